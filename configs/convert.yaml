defaults:
  - program
  - optional model: null  # Only its name is read.
  - _self_

source: ???

hydra:
  help:
    header: |
      Import a published checkpoint. Writes checkpoints/last.ckpt, with the model's preprocessing.

        flashbev convert source=model-000025000.pth model=simplebev output_dir=simplebev
        flashbev convert source=voxelnext.pth model=voxelnext output_dir=voxelnext
