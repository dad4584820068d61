# @package _global_
# ResNet-50 on 256 x 704 images, with the choices that docs/training.md explains.
defaults:
  - plain_r50
  - override /model/view: sampling_stack
  - override /model/depth: bins
  - override /model/attributes: learned
  - override /model/objective: iou

ema: 0.999

data:
  balance: true
  augmentation:
    bev_zoom: 0.05
    bev_rotation: 22.5
    flip_together: true

model:
  grid:
    z: [-1, 3.5, 6]  # Taller than in the generated world, whose ground is flat.
  head:
    score_threshold: 0.01
    peak_window: 1  # A window of three cells would lose a sixth of real pedestrians.
    min_distance: 0.4

optimizer:  # SimpleBEV's rate.
  lr: null
  base_lr: 5.0e-4
  base_samples: 40

trainer:
  max_steps: null
  max_samples: 2_500_000  # As many as in 20 class-balanced epochs of nuScenes, the usual published length.
