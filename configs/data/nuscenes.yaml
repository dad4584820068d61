defaults:
  - common
  - _self_

pipeline: camera
image_size: [256, 704]  # Height and width. An image is shrunk until it just covers this, then cut.
crop_top: 1.0  # The share of the spare rows that is cut from the top, where the sky is.

augmentation:  # Each is drawn evenly from plus to minus its value; a flip half of the time.
  image_zoom: 0.2
  image_shift: 0.1  # As a share of the image's size.
  image_rotation: 5.0  # Degrees.
  image_flip: true
  bev_zoom: 0.1
  bev_shift: 0.5  # Metres.
  bev_rotation: 45.0  # Degrees.
  bev_flip: true
