# What `flashbev show` composes in place of show.yaml when it is given an experiment.
defaults:
  - train
  - _self_

data:
  sample: null
  scene: null
samples: null
video: gif
rerun: false

hydra:
  help:
    header: |
      Draw training samples as the model gets them: resized, augmented, and with pasted objects.

        flashbev show experiment=flashbev_r50 data.root=/data/nuscenes samples=8

      The keys data.*, model.* and seed are those of flashbev train.
