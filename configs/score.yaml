defaults:
  - program
  - _self_

results: ???

data:
  root: ???
  version: null  # By default, the first there of v1.0-trainval, v1.0-mini and v1.0-test.
  split: null  # By default, the version's validation split.
  classes: null  # By default, nuScenes' ten.

hydra:
  help:
    header: |
      Score any detector's submission file as the nuScenes devkit would. Writes metrics.json.

        flashbev score results=results_nusc.json data.root=/data/nuscenes

      Only the tables are read. data.split is the version's validation split unless you name another.
