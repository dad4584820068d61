"""The nuScenes detection scores, the submission format, and the report of all scores."""
