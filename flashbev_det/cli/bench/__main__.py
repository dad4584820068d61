"""`python -m flashbev_det.cli.bench`."""

from flashbev_det.cli.program import run_verb

run_verb("bench")
