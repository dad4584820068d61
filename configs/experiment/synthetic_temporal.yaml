# @package _global_
# The experiment synthetic with depth and an earlier frame, on the same schedule.
# A scene's first keyframe has no past, so give it longer scenes:
#   flashbev generate output_dir=world train_scenes=700 val_scenes=100 frames=8 sweeps=0 image_width=640
defaults:
  - synthetic
  - override /model/depth: bins
  - override /model/time: aligned
  - override /model/attributes: learned
  - override /model/velocity: map

ema: 0.999

data:
  num_workers: 7  # A sample has twice the images.
  augmentation:  # Mirroring hides which side traffic keeps to, and a short run has no need of it.
    image_flip: false
    bev_flip: false

model:
  head:
    score_threshold: 0.01
    peak_window: 3
    # With the default loss, a short run learns that nothing moves.
    velocity_weight: 2.0
    velocity_beta: 4.0
