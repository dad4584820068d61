defaults:
  - program
  - _self_

device: auto
experiments: null
repeats: null
root: null
recipes: null

hydra:
  help:
    header: |
      Check the fused ops' results, then time them beside the tensorized forms.
      Writes bench.md, bench.json and bench.png.

        flashbev bench
        flashbev bench experiments=[paper,heights] repeats=200
        flashbev bench experiments=[training] "recipes=[voxelnext,'voxelnext data.batch_size=8']"

      depth is paper with weights for 64 depths.
      The experiments tail (post-processing), frame, start, sensors, sparse_conv, cross_attention
      and training need a GPU.
      So do spconv_triton and deformops, which time those libraries beside our kernels.
      evaluation times the loop of flashbev eval, which is very slow on a CPU.
      scale takes 20 minutes and 20 GB of memory, and needs Linux.
      tracking takes a few minutes, and needs the nuScenes devkit with motmetrics. maps needs the devkit too.
