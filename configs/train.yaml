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
threads: null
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

      Imported data gets experiment=auto, which is planned from it; a run's recipe.yaml is an experiment too.
      For nuScenes, flashbev_r50_temporal is recommended. demo* and synthetic* are for the generated world.
      Give any other argument of Lightning's Trainer as +trainer.NAME=.
