"""A stage changes the BEV map."""
