# @package _global_
# A recipe that is planned from the dataset, by flashbev_det/planning. This file only lists the parts that
# such a recipe may have, so that --help shows their keys. The plan replaces it.
defaults:
  - override /model/depth: objects
  - override /model/lidar: pillars
  - override /model/radar: pillars
  - override /model/objective: iou
  - override /model/time: aligned
  - override /model/velocity: map

trainer:
  max_steps: null
