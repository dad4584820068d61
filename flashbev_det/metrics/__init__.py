"""Vehicle IoU and the nuScenes detection scores, equal to the published protocols."""
