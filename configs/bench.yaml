defaults:
  - program
  - _self_

device: auto
experiments: null
repeats: null
root: null

hydra:
  help:
    header: |
      Check the fused ops' results, then time them beside the tensorized forms.
      Writes bench.md, bench.json and bench.png.

        flashbev bench
        flashbev bench experiments=[paper,heights] repeats=200

      device=       auto, cpu or cuda
      experiments=  for the view transform: paper, variants, heights, cameras, channels, yardsticks;
                    centerpoint; on a GPU also tail, frame, lidar and cross_attention.
                    By default all these on a GPU, and paper on a CPU.
                    Only if named: training and package (GPU), and scale (20 minutes, 20 GB of memory, Linux)
      repeats=      timed calls of each case; by default 50 on a GPU and 5 on a CPU
      root=         a dataset for training to read; by default, generated images
