# @package _global_
model:
  tasks:
    map:
      _target_: flashbev_det.parts.MapTask
      grid: ${model.grid}
      channels: ${model.channels}
      classes: [drivable_area, ped_crossing, walkway, stop_line, carpark_area, divider]
      weight: 5.0
      dice_weight: 0.1
