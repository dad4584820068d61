defaults:
  - program
  - _self_

data:
  root: ???
  version: null  # By default, the first there of v1.0-trainval, v1.0-mini and v1.0-test.
  sample: null  # A token. By default, the first sample of the split.
  scene: null  # A name, for all its samples.
  split: null  # By default, the version's validation split.
  cameras: null  # By default, all.
  classes: null  # By default, nuScenes' ten.
video: gif  # Of a scene; or mp4, or null.

hydra:
  help:
    header: |
      Draw a dataset's labels and LiDAR points into its images, to check a calibration.

        flashbev show data.root=/data/nuscenes data.scene=scene-0103
