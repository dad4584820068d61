# @package _global_
# The experiment synthetic with the map beside its boxes, for a generated town:
#   flashbev generate output_dir=town roads=town occupancy=true train_scenes=700 val_scenes=100 frames=3 \
#     sweeps=0 radar_sweeps=0 image_width=640
defaults:
  - synthetic
  - override /model/map: layers
  - override /model/attributes: learned
  - override /model/objective: iou

ema: 0.999

data:
  augmentation:  # Mirroring hides which side traffic keeps to, and a short run has no need of it.
    image_flip: false
    bev_flip: false

optimizer:
  method: muon
  weight_decay: 0.05
