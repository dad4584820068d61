# @package _global_
# plain_r50 with the paper's encoder and images, on SimpleBEV's schedule: 25,000 steps of 5 x 8 samples.
# Its length and rate are fixed, so on several GPUs lower accumulate_grad_batches to keep 40 samples a step.
data:
  image_size: [448, 800]
  batch_size: 8
  num_workers: 12  # Eight hardly keep up with an H100.

model:
  encoder:
    backbone: resnet101.tv_in1k
    neck_channels: 512

trainer:
  max_steps: 25000
  accumulate_grad_batches: 5
  gradient_clip_val: 5.0
