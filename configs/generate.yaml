defaults:
  - program
  - _self_

seed: 0
train_scenes: 200
val_scenes: 24
frames: 2
sweeps: 2
radar_sweeps: 3
image_width: 400
roads: arc
occupancy: false
workers: 0

hydra:
  help:
    header: |
      Write a seeded synthetic dataset in nuScenes format (v1.0-trainval) into output_dir.

        flashbev generate output_dir=world
        flashbev generate output_dir=large train_scenes=700 frames=10 image_width=1600
        flashbev generate output_dir=town roads=town occupancy=true
