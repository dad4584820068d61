"""The tuned mode runs a whole frame, from images and points to boxes, as one CUDA graph in bfloat16.

`graphs` captures and replays it, `folding` joins a ResNet's layers beforehand, and `compile_cache` keeps the
compiled code between starts.
"""
