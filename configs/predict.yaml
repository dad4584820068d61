defaults:
  - program
  - ops: fused
  - _self_

checkpoint: ???
trusted_targets: []  # Your own classes that the checkpoint may name.
frame: null  # A YAML or JSON file of cameras, in place of a dataset.

data:
  root: null  # By default, the one that the checkpoint was trained on.
  version: null
  sample: null  # A token. By default, the first sample of the split.
  scene: null  # A name, for all its samples.
  split: null  # By default, the version's validation split.
  cameras: null  # By default, as in training.

device: auto
tuned: false  # Run a frame as one compiled CUDA graph in bfloat16.
pictures: true
draw_above: 0.25  # The least score of a box in the pictures. detections.json has all.
video: gif  # Of a scene; or mp4, or null.

hydra:
  help:
    header: |
      Predict on a sample, a scene, or your own rig. Writes detections.json, vehicle masks and pictures.

        flashbev predict checkpoint=last.ckpt data.root=/data/nuscenes data.scene=scene-0103
        flashbev predict checkpoint=last.ckpt frame=rig.yaml

      A frame file lists cameras, with paths from its own folder and poses from camera to ego:

        cameras:
          - {name: front, image: front.jpg, intrinsic: [[1266, 0, 816], [0, 1266, 491], [0, 0, 1]],
             translation: [1.7, 0, 1.5], rotation: [0.5, -0.5, 0.5, -0.5]}
