defaults:
  - voxelnext

rows: 512
