# @package _global_
model:
  tasks:
    occupancy:
      _target_: flashbev_det.parts.OccupancyTask
      grid: ${model.grid}
      channels: ${model.channels}
      hidden: 256
      heights: [-1, 5.4, 16]
      weight: 10.0
      balance: 0.0
      dice_weight: 1.0
      visible_only: true
