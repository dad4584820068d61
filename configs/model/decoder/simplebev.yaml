_target_: flashbev_det.models.BEVDecoder
channels: ${model.channels}
widths: [64, 128, 256]
blocks: 2
