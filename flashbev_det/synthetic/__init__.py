"""A seeded synthetic world in nuScenes format."""
