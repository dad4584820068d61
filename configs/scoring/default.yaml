# A null keeps a checkpoint's value, or else the dataset's: on nuScenes, that of the official protocol.
max_distance: null
match_distances: null
iou: null
