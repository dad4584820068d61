"""The tuned mode runs a model as a CUDA graph."""
