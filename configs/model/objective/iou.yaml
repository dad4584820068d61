# @package _global_
model:
  box_weight: 1.0
  head:
    objective:
      _target_: flashbev_det.models.IoUObjective
      iou_weight: 2.0
      iou_power: 2.0
