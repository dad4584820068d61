_target_: flashbev_det.models.DenseHead
grid: ${model.grid}
in_channels: ${model.channels}
channels: 64
score_threshold: 0.1
nms_threshold: 0.2
