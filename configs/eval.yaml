defaults:
  - program
  - stored
  - ops: fused
  - scoring: default
  - _self_

tuned: false
tta: false
tf32: false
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

scoring:
  official: false

trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  deterministic: false
  precision: 32-true
  limit_val_batches: null
  enable_progress_bar: true
  logger: null
  callbacks: null

hydra:
  help:
    header: |
      Evaluate a checkpoint. Writes metrics.json and the submission file results_nusc.json.
      On a KITTI import it also writes KITTI's result files, and prints its table.

        flashbev eval checkpoint=last.ckpt data.root=/data/nuscenes
        flashbev eval checkpoint=last.ckpt data.version=v1.0-test ops=tensorized
        flashbev eval checkpoint=fusion.ckpt without=[lidar]

      The model and its preprocessing come from the checkpoint, and so does a null under data or scoring.
      data.split is the version's validation split unless you name another.
