# @package _global_
# The experiment synthetic with radar, on the same world and the same schedule.
defaults:
  - synthetic
  - override /model/radar: cells

data:
  radar_sweeps: 3  # As many as flashbev generate writes for a keyframe.
  augmentation:
    drop_cameras: 0.05
    drop_one_camera: 0.1
    drop_radar: 0.1

model:
  head:
    # With the default loss, a short run learns that nothing moves.
    velocity_weight: 8.0
    velocity_beta: 4.0
