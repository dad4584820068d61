# @package _global_
# flashbev_r50 with radar.
defaults:
  - flashbev_r50
  - override /model/radar: cells

data:
  augmentation:
    drop_cameras: 0.05
    drop_one_camera: 0.1
    drop_radar: 0.1
