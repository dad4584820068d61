"""Hydra configuration, installed as `flashbev_det.configs`."""
