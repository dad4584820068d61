"""Where a detector fails, from its submission file."""
