"""`python -m flashbev_det.cli.bench` runs the verb `bench`."""

from flashbev_det.cli.program import run_verb

run_verb("bench")
