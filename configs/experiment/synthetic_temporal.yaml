# @package _global_
# The experiment synthetic with the parts of flashbev_r50_temporal, on the same schedule.
# A scene's first keyframe has no past, so give it longer scenes:
#   flashbev generate output_dir=world train_scenes=700 val_scenes=100 frames=6 sweeps=0 image_width=640
defaults:
  - synthetic
  - override /model/depth: bins
  - override /model/time: aligned
  - override /model/attributes: learned
  - override /model/velocity: map

ema: 0.999

model:
  head:
    score_threshold: 0.01
    peak_window: 3
    # With the default loss, a short run learns that nothing moves.
    velocity_weight: 2.0
    velocity_beta: 4.0
