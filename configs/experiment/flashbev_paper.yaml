# @package _global_
# The FlashBEV paper's setting: SimpleBEV, with a sum over height in place of its convolution.
defaults:
  - simplebev

model:
  view:
    height: sum
