# @package _global_
# flashbev_r50 with depth, an earlier frame, and the choices that docs/training.md explains.
defaults:
  - flashbev_r50
  - override /model/view: sampling_stack
  - override /model/depth: bins
  - override /model/time: aligned
  - override /model/attributes: learned
  - override /model/velocity: map

ema: 0.999

data:
  balance: true
  augmentation:
    bev_zoom: 0.05
    bev_rotation: 22.5

model:
  grid:
    z: [-1, 3.5, 6]  # Taller than in the generated world, whose ground is flat.
  head:
    score_threshold: 0.01
    peak_window: 3
    velocity_weight: 2.0
    velocity_beta: 4.0
