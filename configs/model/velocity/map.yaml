# @package _global_
model:
  tasks:
    velocity:
      _target_: flashbev_det.parts.VelocityTask
      grid: ${model.grid}
      channels: ${model.channels}
      weight: 2.0
