defaults:
  - program
  - _self_

data:
  root: ???
  version: null  # By default, the first there of v1.0-trainval, v1.0-mini and v1.0-test.
  split: null  # By default, every scene.
  cameras: null  # By default, all.
workers: 0  # Threads; 0 takes every core.

hydra:
  help:
    header: |
      List a dataset's missing and undecodable files, by sensor and scene. Writes check.json.

        flashbev check data.root=/data/nuscenes

      It decodes every keyframe image and LiDAR scan, and fails if a fault would stop a run.
      A scene that lacks all its images, scans or sweeps is listed, and is no failure.
