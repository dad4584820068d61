# @package _global_
# The map alone, with BEVFusion's grid, image size, world augmentation, loss and 20 class-balanced epochs.
# The network and the optimizer are ours. It has not been run on nuScenes.
defaults:
  - plain_r50
  - override /model/view: sampling_stack
  - override /model/map: layers

data:
  balance: true
  augmentation:
    image_rotation: 5.4

model:
  frame: lidar  # The protocol's grid lies around the LiDAR, so Predictor takes the cameras' poses in its frame.
  grid:
    z: [-3.5, 1, 6]
  tasks:
    masks: null
    boxes: null
    map:
      dice_weight: 0.0

trainer:
  max_steps: null
  max_samples: 2_500_000
