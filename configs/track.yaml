defaults:
  - program
  - _self_

results: ???
max_gap: 3.25
refine: false

data:
  root: ???
  version: null
  split: null
  classes: null
  class_map: null

hydra:
  help:
    header: |
      Give any detector's boxes identities over time. Writes the official results_tracking.json.

        flashbev track results=results_nusc.json data.root=/data/nuscenes

      Only the tables are read, and no labels are needed. Score the tracks with flashbev score task=tracking.
      refine=true also mends the detections by their whole tracks, as predict labels= does.
