# @package _global_
# The experiment synthetic with the backbone of synthetic_lidar, on the same world and the same schedule.
defaults:
  - synthetic
  - override /model/lidar: voxelnext

data:
  sweeps: 2
  augmentation:
    drop_cameras: 0.05
    drop_one_camera: 0.1

model:
  also_without: [lidar]
  voxels:
    grid:
      x: [-51.2, 51.2, 1024]
      y: [-51.2, 51.2, 1024]
  backbone:
    blocks: 1
