"""Frames, boxes and the typed data that stages pass to each other."""
