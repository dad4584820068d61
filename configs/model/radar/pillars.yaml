# @package _global_
data:
  radar_sweeps: 6

model:
  branches:
    radar:
      _target_: flashbev_det.parts.RadarPillars
      grid: ${model.grid}
      channels: ${model.channels}
      point_channels: 64
      pillars: 1
      intensity: [5, 8]
