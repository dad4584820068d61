defaults:
  - program
  - stored
  - _self_

format: ???
device: auto
cameras: 6
batch_size: 1

# Real frames. They fix the cameras' calibration, and size the capacity for points.
frame: null
data:
  root: null
  version: null
  sample: null
  scene: null
  cameras: null
  radars: null
  scan_columns: null
  scan_dtype: null
  sweeps: null
  radar_sweeps: null
fixed_rig: true
raw_images: true

room:
  margin: 0.5
  samples: 50
  lidar_points: null
  radar_points: null

hydra:
  help:
    header: |
      Write a model, from its sensors to final boxes, as a file that needs only its runtime.

        flashbev export checkpoint=last.ckpt format=aoti
        flashbev export checkpoint=last.ckpt format=onnx cameras=4
        flashbev export checkpoint=last.ckpt format=onnx frame=rig.yaml
        flashbev export checkpoint=fusion.ckpt format=aoti data.root=/data/nuscenes fixed_rig=false

      aoti writes model.pt2, which on a GPU holds the fused kernels; onnx writes model.onnx, of a camera model.
      model.json describes either, and run_model.py runs it. With frame= or data.*, the file is for that one rig
      and takes its cameras' images as recorded, and its capacity for points is measured on those frames.
