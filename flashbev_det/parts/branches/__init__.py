"""A branch turns what a sensor recorded into a BEV map."""
