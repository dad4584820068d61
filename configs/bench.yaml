defaults:
  - program
  - _self_

device: auto
experiments: null
repeats: null

hydra:
  help:
    header: |
      Check the fused view transform against float64, then time it beside the tensorized form.
      Writes bench.md, bench.json and bench.png.

        flashbev bench
        flashbev bench experiments=[paper,heights] repeats=200

      device=       auto, cpu or cuda
      experiments=  any of paper, variants, heights, cameras, channels and yardsticks;
                    by default all on a GPU, and paper on a CPU
      repeats=      timed calls of each case; by default 50 on a GPU and 5 on a CPU
