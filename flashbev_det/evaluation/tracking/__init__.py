"""Detections are linked into tracks, which are scored by nuScenes' rules."""
