defaults:
  - common
  - _self_

image_size: [256, 704]
crop_top: 1.0

augmentation:
  image_zoom: 0.2
  image_shift: 0.1
  image_rotation: 5.0
  image_flip: true
  bev_zoom: 0.1
  bev_shift: 0.5
  bev_rotation: 45.0
  bev_flip: true
