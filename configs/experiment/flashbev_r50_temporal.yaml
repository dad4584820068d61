# @package _global_
# flashbev_r50 with a memory of earlier frames, from which it learns velocity.
defaults:
  - flashbev_r50
  - override /model/time: recurrent
  - override /model/velocity: map

model:
  head:
    velocity_weight: 2.0
    velocity_beta: 4.0
