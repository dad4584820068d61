# @package _global_
# flashbev_r50 with the encoder, the images and the schedule of plain_r101.
# On several GPUs, lower accumulate_grad_batches to keep about 40 samples a step.
defaults:
  - flashbev_r50
  - plain_r101
