defaults:
  - program
  - _self_

seed: 0
train_scenes: 200  # Up to 700.
val_scenes: 24  # Up to 150.
frames: 2  # Keyframes in a scene, half a second apart; up to 40.
sweeps: 2  # LiDAR scans between two keyframes; up to 9, as in nuScenes.
image_width: 400  # Up to 1600. Images are 16:9.
workers: 0  # Processes; 0 takes every core.

hydra:
  help:
    header: |
      Write a seeded synthetic dataset in nuScenes format (v1.0-trainval) into output_dir.

        flashbev generate output_dir=world
        flashbev generate output_dir=large train_scenes=700 frames=10 image_width=1600
