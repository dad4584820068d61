"""nuScenes as downloaded: its tables, splits and samples."""
