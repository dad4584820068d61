# @package _global_
# The experiment synthetic with the parts of flashbev_r50_temporal, on the same world and schedule.
defaults:
  - synthetic
  - override /model/depth: bins
  - override /model/time: aligned
  - override /model/attributes: learned

ema: 0.999

model:
  head:
    score_threshold: 0.01
    peak_window: 3
    # With the default loss, a short run learns that nothing moves.
    velocity_weight: 8.0
    velocity_beta: 4.0
