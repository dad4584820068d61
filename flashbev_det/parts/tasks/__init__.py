"""A task reads the BEV map, and has its own targets, losses and scores."""
