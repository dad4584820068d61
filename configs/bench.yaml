defaults:
  - program
  - _self_

device: auto
experiments: null
repeats: null

hydra:
  help:
    header: |
      Check the fused ops' results, then time them beside the tensorized forms.
      Writes bench.md, bench.json and bench.png.

        flashbev bench
        flashbev bench experiments=[paper,heights] repeats=200

      device=       auto, cpu or cuda
      experiments=  for the view transform: paper, variants, heights, cameras, channels, yardsticks;
                    centerpoint; on a GPU also tail, frame and lidar.
                    By default all on a GPU, and paper on a CPU
      repeats=      timed calls of each case; by default 50 on a GPU and 5 on a CPU
