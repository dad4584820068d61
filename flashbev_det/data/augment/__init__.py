"""Training samples are changed at random here."""
