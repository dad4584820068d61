# @package _global_
# SimpleBEV as published: 25,000 steps of 5 x 8 samples.
defaults:
  - override /data: simplebev
  - override /model: simplebev

optimizer:  # The first 25,000 steps of the authors' linear cycle of 25,100.
  lr: null
  base_lr: 5.0e-4
  base_samples: 40
  weight_decay: 1.0e-7
  warmup: 0.0502
  fall: linear
  end: 0.0042
  beta2: 0.999

trainer:
  precision: 32-true
  max_steps: null
  max_samples: 1_000_000
  accumulate_grad_batches: 5
  gradient_clip_val: 1.0  # Of the five gradients' mean. The authors clip their sum to 5.
