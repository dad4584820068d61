"""The tuned mode runs a whole frame, from images and points to boxes, as one CUDA graph in bfloat16.

`graphs` captures and replays it, and `folding` joins a ResNet's layers beforehand.
"""
