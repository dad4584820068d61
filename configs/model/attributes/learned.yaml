# @package _global_
model:
  tasks:
    boxes:
      _target_: flashbev_det.parts.AttributeBoxTask
      channels: ${model.channels}
      attribute_weight: 0.2
