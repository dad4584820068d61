_target_: flashbev_det.models.SamplingView
grid: ${model.grid}
channels: ${model.channels}
height: sum  # Or stack, which mixes the heights by a convolution.
