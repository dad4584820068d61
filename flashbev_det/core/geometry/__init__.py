"""Frames, boxes, lenses and regions follow the conventions in `docs/frames.md`."""
