defaults:
  - program
  - stored
  - ops: fused
  - _self_

frame: null
source: null
rate: null
tolerance: null
lidar_height: null

bag:
  lidars: null
  cameras: null
  radars: null
  ego_frame: null
  poses: null
  mounts: null

data:
  root: null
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
  image_size: null
  crop_top: null
  sweeps: null
  radar_sweeps: null
  radar_filters: null
  occupancy: null

device: auto
tuned: false
tta: false
pictures: true
draw_above: 0.25
video: gif
rerun: false
labels: null
label_above: 0.25

hydra:
  help:
    header: |
      Predict on a sample, a scene, or your own rig. Writes detections.json, masks, pictures and a video.

        flashbev predict checkpoint=last.ckpt data.root=/data/nuscenes data.scene=scene-0103
        flashbev predict checkpoint=last.ckpt frame=rig.yaml
        flashbev predict checkpoint=last.ckpt source=recordings video=mp4
        flashbev predict checkpoint=last.ckpt source=recordings labels=sustechpoints rerun=true

      source= is a folder or a bag, as for flashbev import. There and in a scene, each box has a track.

      A frame file lists cameras, with paths from its own folder and poses from camera to ego:

        cameras:
          - {name: front, image: front.jpg, intrinsic: [[1266, 0, 816], [0, 1266, 491], [0, 0, 1]],
             translation: [1.7, 0, 1.5], rotation: [0.5, -0.5, 0.5, -0.5]}
