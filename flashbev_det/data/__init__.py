"""nuScenes as downloaded: its tables, splits and camera samples."""
