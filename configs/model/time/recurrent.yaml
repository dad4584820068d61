_target_: flashbev_det.parts.TemporalStage
grid: ${model.grid}
channels: ${model.channels}
frames: 1
max_gap: 1.5
decay: 0.5
clip: 10
