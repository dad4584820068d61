"""This package draws pictures, videos and the 3D viewer's file, without a display."""
