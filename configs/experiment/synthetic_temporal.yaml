# @package _global_
# The experiment synthetic with depth, an earlier frame and averaged weights, on the same world and schedule.
defaults:
  - synthetic
  - override /model/depth: bins
  - override /model/time: aligned

ema: 0.999

model:
  head:
    score_threshold: 0.01
