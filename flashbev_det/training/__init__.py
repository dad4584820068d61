"""Training and validation in Lightning."""
