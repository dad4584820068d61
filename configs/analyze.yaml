defaults:
  - program
  - scoring: default
  - _self_

results: ???
against: null
worst: 6

data:
  root: ???
  version: null
  split: null
  cameras: null
  classes: null
  class_map: null
  scan_columns: null
  scan_dtype: null

hydra:
  help:
    header: |
      Report where any detector's submission file fails. Writes report.html and analysis.json.

        flashbev analyze results=results_nusc.json data.root=/data/nuscenes
        flashbev analyze results=new.json against=baseline.json data.root=/data/nuscenes

      The tables are enough. Images and scans are drawn where they are there.
