"""Identities for boxes over time."""
