# @package _global_
# SimpleBEV with radar, as published.
defaults:
  - simplebev
  - override /model: simplebev_points

data:
  radar_sweeps: 5
  radar_filters: false
