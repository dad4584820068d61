defaults:
  - common
  - _self_

pipeline: simplebev
image_size: [448, 800]

augmentation:
  image_zoom: 0.2
  image_shift: 0.2
  image_flip: true
  bev_flip: true
  any_reference: true
