# @package _global_
# Occupancy alone, with the grid, image size, flips, loss, optimizer and 24 epochs of FlashOcc's ResNet-50 model.
# The network is ours. It has not been run on nuScenes.
# FlashOcc starts from a trained detector, as init_from=FILE init_partial=true does here.
defaults:
  - plain_r50
  - override /model/view: sampling_stack
  - override /model/occupancy: heights

ema: 0.999

data:
  augmentation:
    image_rotation: 5.4
    bev_zoom: 0.0
    bev_shift: 0.0
    bev_rotation: 0.0

model:
  grid:
    x: [-40, 40, 200]
    y: [-40, 40, 200]
    z: [-1, 5.4, 16]
  tasks:
    masks: null
    boxes: null
    occupancy:
      hidden: 512
      weight: 1.0
      dice_weight: 0.0

optimizer:
  lr: 1.0e-4
  warmup: 0.005
  start: 0.001
  end: 1.0

trainer:
  accumulate_grad_batches: 2
  gradient_clip_val: 5.0
  max_steps: null
  max_samples: 675_000
