"""A user's own recordings become a dataset in nuScenes' layout."""
