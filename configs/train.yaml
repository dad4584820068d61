defaults:
  - program
  - data: nuscenes
  - model: camera
  - ops: fused
  - trainer: default
  - _self_
  - experiment: flashbev_r50

resume: null  # A checkpoint whose run to continue, with its settings.
init_from: null  # A checkpoint whose weights to start from.
trusted_targets: []  # Your own classes that a resumed checkpoint may name.
seed: 0
tf32: true  # Whether float32 convolutions and matrix products may use TF32.
compile: false  # Whether to compile a camera model's dense parts for training on a GPU.
checkpoint_every: 1000  # Steps; 0 saves at the end only.

optimizer:  # AdamW on a one-cycle schedule.
  lr: 5.0e-4  # The peak.
  weight_decay: 0.01
  warmup: 0.05  # The share of the steps before the peak.
  start: 0.04  # The first rate, as a share of the peak.
  end: 0.0  # The last, likewise.
  rise: linear  # Or cosine.
  fall: cosine  # Or linear.
  beta1: [0.9, 0.9]  # At both ends, and at the peak.
  beta2: 0.99

hydra:
  help:
    header: |
      Train a model. Writes checkpoints/last.ckpt and best.ckpt, metrics.json, config.yaml and TensorBoard logs.

        flashbev train experiment=flashbev_r50 data.root=/data/nuscenes
        flashbev train resume=outputs/train/RUN/checkpoints/last.ckpt

      experiment=  flashbev_r50 (default), flashbev_r101, simplebev, flashbev_paper, voxelnext,
                   or for the generated world demo (CPU) and synthetic (GPU)
      ops=         fused (default) or tensorized
      trainer.*    Lightning's Trainer; add an argument that is not listed with +trainer.NAME=
