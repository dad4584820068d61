# @package _global_
# The network of the experiment synthetic with depth, for occupancy alone, on the town of synthetic_map.
defaults:
  - synthetic
  - override /model/depth: bins
  - override /model/occupancy: heights

data:
  image_size: [256, 640]  # The labels reach higher than the objects do.
  crop_top: 0.5
  augmentation:
    bev_shift: 0.0  # It would round the labels to the nearest voxel.

model:
  grid:
    x: [-40, 40, 200]
    y: [-40, 40, 200]
    z: [-0.2, 4.6, 12]
  tasks:
    masks: null
    boxes: null
    occupancy:
      balance: 0.25

ema: 0.999

optimizer:
  method: muon
  weight_decay: 0.05
