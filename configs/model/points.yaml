# The dense model without its cameras. Give it a branch with model/lidar= or model/radar=.
defaults:
  - camera
  - _self_
  - override encoder: null
  - override view: null

branches:
  camera: null
