defaults:
  - program
  - stored
  - _self_

format: ???
device: auto
cameras: 6
batch_size: 1

# Any of these fixes the rig.
frame: null
data:
  root: null
  version: null
  sample: null
  scene: null
  cameras: null

hydra:
  help:
    header: |
      Write a camera model, from images and calibration to final boxes, as a file that needs only its runtime.

        flashbev export checkpoint=last.ckpt format=aoti
        flashbev export checkpoint=last.ckpt format=onnx cameras=4
        flashbev export checkpoint=last.ckpt format=onnx frame=rig.yaml

      aoti writes model.pt2, which on a GPU holds the fused kernels; onnx writes model.onnx.
      model.json describes either. With frame= or data.*, the file is for that one calibration:
      it takes only images, and needs far less memory.
