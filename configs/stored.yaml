# What the verbs that start from a checkpoint share. A null keeps the checkpoint's value.
checkpoint: ???
trusted_targets: []
model:
  head:
    score_threshold: null
    nms_threshold: null
    peak_window: null
    min_distance: null
