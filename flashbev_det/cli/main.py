"""The console script `flashbev` hands the rest of its command line to the verb that comes first."""

import argparse
import sys
from importlib.metadata import version

from flashbev_det.cli.program import run_verb
from flashbev_det.settings.verbs import VERBS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="flashbev",
        usage="flashbev VERB [key=value ...]",
        description="Train, score and deploy BEV perception. `flashbev VERB --help` lists a verb's keys.",
    )
    parser.add_argument("--version", action="version", version=version("flashbev-det"))
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for name, (_, purpose) in VERBS.items():
        verbs.add_parser(name, help=purpose)
    verb = parser.parse_args(sys.argv[1:2]).verb
    run_verb(verb, sys.argv[2:])
