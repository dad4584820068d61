# @package _global_
# SimpleBEV's variant with the LiDAR's occupancy.
defaults:
  - simplebev
  - override /model: simplebev_points

data:
  sweeps: 5

model:
  branches:
    points:
      kind: lidar
