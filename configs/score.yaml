defaults:
  - program
  - scoring: default
  - _self_

results: ???
task: detection

data:
  root: ???
  version: null
  split: null
  classes: null
  class_map: null

scoring:
  official: false

hydra:
  help:
    header: |
      Score any detector's submission file as the nuScenes devkit would. Writes metrics.json.

        flashbev score results=results_nusc.json data.root=/data/nuscenes

      Only the tables are read. data.split is the version's validation split unless you name another.
