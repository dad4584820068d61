defaults:
  - sampling

height: stack
