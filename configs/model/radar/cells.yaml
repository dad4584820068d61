# @package _global_
data:
  radar_sweeps: 6  # At 13 Hz, those since the keyframe before.

model:
  branches:
    radar:
      _target_: flashbev_det.parts.RadarBranch
      grid: ${model.grid}
      channels: ${model.channels}
      point_channels: 64
