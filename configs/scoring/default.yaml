# A null keeps a checkpoint's value, or else that of the official nuScenes protocol.
max_distance: null
match_distances: null
