"""KITTI's object benchmark: its label and result files, and its scores."""
