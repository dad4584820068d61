"""The console script `flashbev` hands the rest of its command line to the verb that comes first."""

import argparse
import os
import sys
from importlib.metadata import version

from flashbev_det.cli.program import run_verb
from flashbev_det.settings.verbs import VERBS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="flashbev",
        usage="flashbev VERB [key=value ...]",
        description="Bird's-eye-view perception on nuScenes. `flashbev VERB --help` lists a verb's keys.",
    )
    parser.add_argument("--version", action="version", version=version("flashbev-det"))
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for name, (_, purpose) in VERBS.items():
        verbs.add_parser(name, help=purpose)
    verb = parser.parse_args(sys.argv[1:2]).verb
    _limit_spinning()
    run_verb(verb, sys.argv[2:])


def _limit_spinning() -> None:
    """Make torch's idle threads sleep soon. OpenMP reads this once, as torch is imported.

    By default they spin for milliseconds. On a busy machine they then hold the very cores that the other
    threads wait for, and a small model runs over ten times slower than on one thread.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
