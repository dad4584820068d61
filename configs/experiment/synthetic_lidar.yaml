# @package _global_
# A small VoxelNeXt, on the world and the schedule of the experiment synthetic.
defaults:
  - override /data: lidar
  - override /model: voxelnext

data:
  sweeps: 2
  batch_size: 8
  num_workers: 4
  balance: true
  augmentation:  # As in synthetic, so that only the sensor differs.
    paste: 0
    bev_zoom: 0.0
    bev_rotation: 0.0
    normal_shift: false

model:
  channels: 64
  grid:
    x: [-51.2, 51.2, 1024]
    y: [-51.2, 51.2, 1024]
  voxels:
    voxels: 16777216  # Only the published model drops voxels in evaluation.
  backbone:
    blocks: 1
  head:
    channels: 64

optimizer:
  lr: 3.0e-3

trainer:
  max_steps: 4000
  val_check_interval: 800
