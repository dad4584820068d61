# @package _global_
defaults:
  - bins
  - _self_

model:
  tasks:
    depth:
      _target_: flashbev_det.parts.ObjectDepthTask
      weight: 1.0
