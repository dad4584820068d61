defaults:
  - program
  - _self_

checkpoint: ???
trusted_targets: []  # Your own classes that the checkpoint may name.
format: ???
device: auto  # That an AOTInductor package is for.
cameras: 6
batch_size: 1

hydra:
  help:
    header: |
      Write a camera model, from images and calibration to final boxes, as a file that needs only its runtime.

        flashbev export checkpoint=last.ckpt format=aoti
        flashbev export checkpoint=last.ckpt format=onnx cameras=4

      format=  aoti for an AOTInductor package (model.pt2), which on a GPU holds the fused kernels;
               onnx for standard operators only (model.onnx). model.json describes either.
