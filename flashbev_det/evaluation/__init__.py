"""Detections and tracks are scored and analysed here."""
