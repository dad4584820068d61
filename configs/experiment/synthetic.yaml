# @package _global_
# A ResNet-18 model that learns a generated world in a few minutes on a GPU, with no download:
#   flashbev generate output_dir=world train_scenes=700 val_scenes=100 frames=3 sweeps=0 image_width=640
defaults:
  - override /model/view: sampling_stack

data:
  image_size: [160, 640]
  crop_top: 0.68
  batch_size: 8
  num_workers: 4
  balance: true
  augmentation:
    image_zoom: 0.0
    image_shift: 0.02
    image_rotation: 0.0
    bev_zoom: 0.0
    bev_rotation: 0.0

model:
  channels: 64
  vehicle_weight: 60.0
  grid:
    z: [-0.75, 2.25, 6]
  encoder:
    backbone: resnet18
    pretrained: false
    neck_channels: 128
  head:
    channels: 64
    rows: 1500

optimizer:
  lr: 3.0e-3

trainer:
  max_steps: 4000
  val_check_interval: 800
