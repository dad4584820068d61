"""`python -m flashbev_det.cli.bench` runs the verb `bench`."""

from flashbev_det.cli.program import run_verb

if __name__ == "__main__":
    run_verb("bench")
