# @package _global_
# flashbev_r50 with VoxelNeXt's backbone. To start from both: init_from=[camera.ckpt,lidar.ckpt]
defaults:
  - flashbev_r50
  - override /model/lidar: voxelnext

data:
  augmentation:
    drop_cameras: 0.05
    drop_one_camera: 0.1

model:
  also_without: [lidar]  # The LiDAR is so much easier that the cameras learn little while it is there.
