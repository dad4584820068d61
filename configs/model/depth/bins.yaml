# @package _global_
model:
  depth:
    _target_: flashbev_det.models.DepthNet
    channels: ${model.channels}
    hidden: ${model.channels}
    bins: 64
    depth_range: [1, 64]
  branches:
    camera:
      depth: ${model.depth}
  tasks:
    depth:
      _target_: flashbev_det.parts.DepthTask
      weight: 10.0  # At 1, the other losses drown this one.
