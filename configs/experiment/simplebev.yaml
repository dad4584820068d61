# @package _global_
# SimpleBEV as published: 25,000 steps of 5 x 8 samples.
# On several GPUs, lower accumulate_grad_batches to keep about 40 samples a step.
defaults:
  - override /data: simplebev
  - override /model: simplebev

optimizer:  # The first 25,000 steps of the authors' linear cycle of 25,100.
  lr: 5.0e-4
  weight_decay: 1.0e-7
  warmup: 0.0502
  fall: linear
  end: 0.0042
  beta2: 0.999

trainer:
  precision: 32-true
  max_steps: 25000
  accumulate_grad_batches: 5
  gradient_clip_val: 1.0  # Of the five gradients' mean. The authors clip their sum to 5.
