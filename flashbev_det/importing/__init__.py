"""Recordings in other layouts, written as a dataset in nuScenes' format."""
