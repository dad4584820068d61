defaults:
  - program
  - _self_

data:
  root: ???
  version: null
  sample: null
  scene: null
  split: null
  cameras: null
  radars: null
  classes: null
  class_map: null
  scan_columns: null
  scan_dtype: null
video: gif
rerun: false

hydra:
  help:
    header: |
      Draw a dataset's labels and its LiDAR and radar points into its images, to check a calibration.

        flashbev show data.root=/data/nuscenes data.scene=scene-0103

      With an experiment it draws training samples as the model gets them. Add --help for the keys of that.

        flashbev show experiment=flashbev_r50 data.root=/data/nuscenes
