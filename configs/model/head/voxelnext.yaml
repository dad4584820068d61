_target_: flashbev_det.models.SparseHead
grid: ${model.grid}
in_channels: ${model.channels}
channels: 128
rows: 5000  # Room for a 3 x 3 patch around each of the 500 boxes that a sample may have.
score_threshold: 0.1
nms_threshold: 0.2
