"""Triton kernels of the view transform.

Channels are cut into CHUNKS of LANES, and a tile is a tuple with one (rows, LANES) tensor a chunk.
(A third tensor axis would be spread over the threads differently by each version of Triton.) The few
threads that share a row first work out the geometry of one voxel each, then pass it round by
shuffles while they take those voxels in turn. So geometry is not repeated for the channels.
"""
