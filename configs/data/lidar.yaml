defaults:
  - common
  - _self_

pipeline: lidar
sweeps: 10  # The keyframe's scan, and those before it.
batch_size: 4

augmentation:
  paste: 2  # Objects that each class of a sample is topped up to.
  bev_zoom: 0.1  # Drawn evenly from plus to minus this, like the rotation.
  bev_rotation: 45.0  # Degrees.
  bev_shift: 0.5  # Metres: the standard deviation along each axis.
  bev_flip: true
