defaults:
  - program
  - _self_

checkpoint: ???
trusted_targets: []  # Your own classes that the checkpoint may name.
device: auto
samples: null  # How many of the split to score; by default all.
repeats: 20  # Timed calls of each row.

data:
  root: null  # By default, the one that the checkpoint was trained on.
  version: null  # By default, the checkpoint's if the root has it, else the first there.
  split: null  # By default, the version's validation split.
  cameras: null  # By default, as in training.
  batch_size: null
  num_workers: null

hydra:
  help:
    header: |
      Evaluate a checkpoint with everything tensorized, each op fused alone, and everything fused.
      Writes one table as ablation.md, ablation.csv and ablation.png.

        flashbev ablate checkpoint=last.ckpt data.root=/data/nuscenes
