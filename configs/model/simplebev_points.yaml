defaults:
  - simplebev
  - _self_

view:
  activate: false  # The join does that, for the sum of both branches.
branches:
  points:
    _target_: flashbev_det.parts.SimpleBEVPoints
    grid: ${model.grid}
    channels: ${model.channels}
    kind: radar
stages:
  join:
    _target_: flashbev_det.parts.SimpleBEVJoin
    channels: ${model.channels}
