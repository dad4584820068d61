"""This package trains and validates models with Lightning."""
