"""Models as files: our own checkpoints, and imports of published ones."""
