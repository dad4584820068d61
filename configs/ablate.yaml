defaults:
  - program
  - stored
  - scoring: default
  - _self_

device: auto
samples: null
repeats: 20
without: []

data:
  root: null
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
  batch_size: null
  num_workers: null

hydra:
  help:
    header: |
      Evaluate a checkpoint with everything tensorized, each op fused alone, and everything fused.
      Writes one table as ablation.md, ablation.csv and ablation.png.

        flashbev ablate checkpoint=last.ckpt data.root=/data/nuscenes
