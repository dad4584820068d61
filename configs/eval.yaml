defaults:
  - program
  - ops: fused
  - _self_

checkpoint: ???
trusted_targets: []  # Your own classes that the checkpoint may name.
tuned: false  # Also run the tuned mode (bfloat16, compiled, one CUDA graph), and compare the scores.
tf32: false  # Off, so that both op sets give the same boxes.

data:
  root: null  # By default, the one that the checkpoint was trained on.
  version: null  # By default, the checkpoint's if the root has it, else the first there.
  split: null  # By default, the version's validation split.
  cameras: null  # By default, as in training.
  batch_size: null  # By default, as in training.
  num_workers: null

trainer:
  accelerator: auto
  devices: 1
  precision: 32-true
  limit_val_batches: null
  enable_progress_bar: true

hydra:
  help:
    header: |
      Evaluate a checkpoint. Writes metrics.json and the submission file results_nusc.json.

        flashbev eval checkpoint=last.ckpt data.root=/data/nuscenes
        flashbev eval checkpoint=last.ckpt data.version=v1.0-test ops=tensorized

      The model and its preprocessing come from the checkpoint, and so does a null under data.
      data.split is the version's validation split unless you name another.
