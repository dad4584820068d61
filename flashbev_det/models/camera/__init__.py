"""These networks encode images and lift their features into the BEV map."""
