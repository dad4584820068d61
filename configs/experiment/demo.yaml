# @package _global_
# A small model that learns the generated world in a few minutes on two CPU cores, with no download.
defaults:
  - override /model/view: sampling_stack
  - override /model/head: voxelnext_small

# Its operations are so small that a second thread gains little, and on a busy machine can halve the speed.
threads: 1

data:
  image_size: [64, 320]
  crop_top: 0.62
  batch_size: 1
  num_workers: 0
  augmentation:
    image_zoom: 0.0
    image_shift: 0.0
    image_rotation: 0.0
    image_flip: false
    bev_zoom: 0.0
    bev_rotation: 0.0

model:
  channels: 24
  vehicle_weight: 30.0
  grid:
    x: [-48, 48, 96]
    y: [-32, 32, 64]
    z: [-0.75, 2.25, 4]
  encoder:
    backbone: test_resnet
    pretrained: false
    neck_channels: 32
  decoder:
    widths: [32, 48, 64]
    blocks: 1
  head:
    channels: 32

optimizer:
  lr: 4.0e-3

trainer:
  precision: 32-true
  max_steps: 1400
