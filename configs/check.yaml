defaults:
  - program
  - _self_

data:
  root: ???
  version: null
  split: null
  cameras: null
  radars: null
  classes: null
  class_map: null
  scan_columns: null
  scan_dtype: null
workers: 0

hydra:
  help:
    header: |
      List a dataset's missing and undecodable files, by sensor and scene. Writes check.json.

        flashbev check data.root=/data/nuscenes

      It decodes every keyframe image, LiDAR scan and radar sweep, and fails if a fault would stop a run,
      such as a unit, a calibration or a scan's layout that cannot be right.
      A scene that lacks all its images, scans or sweeps is listed, and is no failure.
