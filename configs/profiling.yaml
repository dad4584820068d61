# What the two forms of `flashbev profile` share.
data:
  root: null
  sample: null
  scene: null
device: auto
tuned: null
batch_size: 1
repeats: null
