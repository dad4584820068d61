# @package _global_
# The experiment synthetic with depth, a recurrent memory and the IoU objective, on a longer schedule.
# A scene's first keyframe has no past, so give it longer scenes:
#   flashbev generate output_dir=world train_scenes=700 val_scenes=100 frames=8 sweeps=0 image_width=640
defaults:
  - synthetic
  - override /model/depth: bins
  - override /model/time: recurrent
  - override /model/attributes: learned
  - override /model/velocity: map
  - override /model/objective: iou

ema: 0.999

data:
  batch_size: 12
  num_workers: 6
  augmentation:  # Mirroring hides which side traffic keeps to, and a short run has no need of it.
    image_flip: false
    bev_flip: false

model:
  time:
    clip: 4  # A short run needs to see many scenes.
  head:
    score_threshold: 0.01
    min_distance: 0.5
    # With the default loss, a short run learns that nothing moves.
    velocity_weight: 3.0
    velocity_beta: 1.0

optimizer:
  method: muon
  weight_decay: 0.05

trainer:
  max_steps: 7500
  val_check_interval: 7500
