defaults:
  - program
  - stored
  - profiling
  - ops: fused
  - _self_

data:
  version: null
  split: null
  cameras: null
  radars: null
  classes: null
  class_map: null
  scan_columns: null
  scan_dtype: null
  image_size: null
  crop_top: null
  sweeps: null
  radar_sweeps: null
  radar_filters: null
  occupancy: null

hydra:
  help:
    header: |
      Measure a model's parameters, FLOPs, peak memory and latency, for each part. Writes profile.json.

        flashbev profile checkpoint=last.ckpt
        flashbev profile experiment=flashbev_r50 data.image_size=[448,800]

      The frame is a sample of the model's dataset, or without one a generated frame.
