"""Detections are scored by nuScenes' and KITTI's rules."""
