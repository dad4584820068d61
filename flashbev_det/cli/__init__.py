"""The `flashbev` verbs. Each is a Hydra program, which also runs as `python -m flashbev_det.cli.VERB`."""
