# @package _global_
# flashbev_r50 with the encoder, the images and the batches of plain_r101.
defaults:
  - flashbev_r50
  - plain_r101

trainer:
  max_steps: null
