"""Everything else builds on these errors, files, devices, classes and batches."""
