# @package _global_
# SimpleBEV's variant that only knows where radar points are.
defaults:
  - simplebev_radar

model:
  branches:
    points:
      kind: radar_binary
