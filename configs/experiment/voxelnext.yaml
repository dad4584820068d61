# @package _global_
# VoxelNeXt as published: 20 class-balanced epochs, at 8 x 4 samples a step.
defaults:
  - override /data: lidar
  - override /model: voxelnext

data:
  balance: true

optimizer:
  lr: null
  base_lr: 1.0e-3
  base_samples: 32
  warmup: 0.4
  start: 0.1
  rise: cosine
  end: 1.0e-5
  beta1: [0.95, 0.85]

trainer:
  precision: 32-true
  max_steps: null
  max_epochs: 20
  accumulate_grad_batches: 8
