defaults:
  - common
  - _self_

pipeline: lidar
sweeps: 10
batch_size: 4

augmentation:
  paste: 2
  bev_zoom: 0.1
  bev_rotation: 45.0
  bev_shift: 0.5
  bev_flip: true
