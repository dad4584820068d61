"""This package reads and writes our own checkpoints, and imports published ones."""
