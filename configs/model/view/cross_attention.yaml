_target_: flashbev_det.models.CrossAttentionView
grid: ${model.grid}
channels: ${model.channels}
pyramid: ${model.encoder.pyramid}
layers: 3
heads: 4
points: 8
