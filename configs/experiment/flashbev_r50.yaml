# @package _global_
# ResNet-50 on 256 x 704 images. The schedule is VoxelNeXt's length: 20 passes over the training set.
data:
  image_size: [256, 704]
  batch_size: 8

model:
  encoder:
    backbone: resnet50.tv_in1k
    neck_channels: 256

trainer:
  max_steps: 70000
