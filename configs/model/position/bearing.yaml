_target_: flashbev_det.parts.BearingStage
grid: ${model.grid}
channels: ${model.channels}
