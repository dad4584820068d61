"""These are the view transform's Triton kernels. A tap is one of the four pixels of a bilinear sample.

A tile of the forward pass has one row per BEV cell. Its TILE_C channels are split into CHUNKS
chunks of LANES, and it is held as a tuple of one (rows, LANES) tensor per chunk, because each version of
Triton would spread a third tensor axis over the threads differently. The threads that share a row each
compute the geometry of one voxel. They then sample those voxels in turn, passing the geometry by warp
shuffles, so that it is not recomputed for each channel.
"""
