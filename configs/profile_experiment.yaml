# What `flashbev profile` composes in place of profile.yaml when it is given an experiment.
defaults:
  - profiling
  - train
  - _self_

hydra:
  help:
    header: |
      Measure each part of an experiment's untrained model. Writes profile.json.

        flashbev profile experiment=flashbev_r50 model.encoder.backbone=convnext_tiny

      The keys data.*, model.* and ops.* are those of flashbev train.
