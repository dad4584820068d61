_target_: flashbev_det.parts.TemporalStage
grid: ${model.grid}
channels: ${model.channels}
frames: 1
max_gap: 1.5
