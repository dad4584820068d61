defaults:
  - common
  - _self_

pipeline: simplebev
image_size: [448, 800]  # Height and width, which an image is resized to by nearest neighbour.

augmentation:  # Each is drawn evenly from plus to minus its value; a flip half of the time.
  image_zoom: 0.2
  image_shift: 0.2  # As a share of the image's shorter side.
  image_flip: true  # Undone after the encoder.
  bev_flip: true  # Undone before the heads.
  any_reference: true  # Whether other cameras than the front one may carry the grid.
