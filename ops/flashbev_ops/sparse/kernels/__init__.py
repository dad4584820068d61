"""Sparse convolution's kernels treat a 2D map as a 3D one of depth 1, with axes z, y and x.

A "line" is the taps of a kernel that differ only in x. An output's "pattern" has one bit for each line, which
is set if any tap of that line has an input. Only padding has the pattern 0, and after an overflow of a
capacity every pattern is negative.
"""
