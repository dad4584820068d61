"""A small world is generated in nuScenes' layout, for the demo, the tests and the benchmarks."""
