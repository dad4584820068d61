"""`flashbev VERB overrides...`."""

import argparse
import runpy
import sys
from importlib.metadata import version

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
    del sys.argv[1]
    # As `python -m` would, which is how Lightning starts the other processes of a distributed run.
    runpy.run_module(f"flashbev_det.cli.{verb}", run_name="__main__", alter_sys=True)
