"""Checks and timings of the fused ops against their tensorized forms."""
