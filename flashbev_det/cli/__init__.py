"""The `flashbev` command. Each verb is a Hydra program, which also runs as `python -m flashbev_det.cli.VERB`.

Nothing here imports torch. A verb's work, in `commands`, is loaded only once its settings are found right.
"""
