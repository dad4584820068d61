_target_: flashbev_det.parts.UNetDecoder
channels: ${model.channels}
widths: [64, 128, 256]
blocks: 2
