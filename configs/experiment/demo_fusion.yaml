# @package _global_
# The model of scripts/demo. From cameras and a LiDAR, it learns the generated world in two minutes on a CPU.
defaults:
  - demo
  - override /model/lidar: pillars
  - override /model/objective: iou
  - override /model/attributes: learned

data:
  sweeps: 1
  balance: true
  augmentation:
    bev_shift: 0.0
    bev_flip: false  # Mirroring hides which side traffic keeps to, and so the vehicles' headings.

model:
  vehicle_weight: 25.0
  also_without: [lidar]
  branches:
    lidar:
      point_channels: 24
  encoder:
    neck_channels: 24
    norm: batch
  view:
    norm: batch
  decoder:
    widths: [32, 32, 48]
    norm: batch
  head:
    score_threshold: 0.01
    min_distance: 0.5
    objective:
      iou_power: 1.0

optimizer:
  method: muon
  lr: 2.0e-2
  fall: linear
  weight_decay: 0.05

trainer:
  max_steps: 700
