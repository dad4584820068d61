defaults:
  - program
  - data: nuscenes
  - model: camera
  - ops: fused
  - trainer: default
  - scoring: default
  - _self_
  - experiment: flashbev_r50

resume: null
init_from: null
init_partial: false
trusted_targets: []
seed: 0
tf32: true
cuda_graph: true
compile: false
checkpoint_every: 1000
freeze: []
ema: null
early_stopping: null
loss_weights: null

optimizer:
  method: adamw
  lr: 5.0e-4
  base_lr: null
  base_samples: null
  weight_decay: 0.01
  warmup: 0.05
  start: 0.04
  end: 0.0
  rise: linear
  fall: cosine
  beta1: [0.9, 0.9]
  beta2: 0.99
  lr_factors: null

hydra:
  help:
    header: |
      Train a model. Writes checkpoints/last.ckpt and best.ckpt, metrics.json, config.yaml and TensorBoard logs.

        flashbev train data.root=imported
        flashbev train experiment=flashbev_r50 data.root=/data/nuscenes
        flashbev train resume=outputs/train/RUN/checkpoints/last.ckpt

      experiment=  auto (planned from the data; the default if it was imported), or a run's recipe.yaml;
                   flashbev_r50 (the default otherwise), flashbev_r50_temporal (recommended), flashbev_r101,
                   plain_r50, plain_r101, simplebev, flashbev_paper, voxelnext;
                   with several sensors flashbev_radar, flashbev_fusion, simplebev_radar;
                   for the generated world demo (CPU), and on a GPU synthetic, synthetic_temporal,
                   synthetic_radar, synthetic_lidar and synthetic_fusion
      ops=         fused (default) or tensorized
      trainer.*    Lightning's Trainer; add an argument that is not listed with +trainer.NAME=
