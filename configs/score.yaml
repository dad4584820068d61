defaults:
  - program
  - scoring: default
  - _self_

results: ???
task: detection
labels: null
frames: null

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
      Score any detector's results as the nuScenes devkit or KITTI's scorer would. Writes metrics.json.

        flashbev score results=results_nusc.json data.root=/data/nuscenes
        flashbev score task=kitti results=my_results labels=/data/kitti/training/label_2

      Only the tables are read. data.split is the version's validation split unless you name another.
