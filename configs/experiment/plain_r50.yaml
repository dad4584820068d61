# @package _global_
# The FlashBEV paper's network with a ResNet-50 and the sparse head. flashbev bench times it.
# It sums heights and has no depth, so flashbev_r50 learns far better.
data:
  image_size: [256, 704]
  batch_size: 8

model:
  encoder:
    backbone: resnet50.tv_in1k
    neck_channels: 256

trainer:
  max_steps: 70000
