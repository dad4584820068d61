_target_: flashbev_det.models.SamplingView
grid: ${model.grid}
channels: ${model.channels}
height: sum
