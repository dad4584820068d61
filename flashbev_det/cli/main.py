"""`flashbev VERB overrides...`."""

import argparse
import runpy
import sys
from importlib.metadata import version

VERBS = {
    "train": "train a model",
    "eval": "evaluate a checkpoint, and write its submission file",
    "score": "score any detector's submission file",
    "predict": "predict on a sample, a scene or your own rig, with pictures",
    "show": "draw a dataset's labels",
    "ablate": "compare a checkpoint's fused and tensorized ops",
    "export": "write a camera model for AOTInductor or ONNX Runtime",
    "convert": "import a published SimpleBEV or VoxelNeXt checkpoint",
    "check": "list a dataset's missing and undecodable files",
    "generate": "write a synthetic dataset in nuScenes format",
    "bench": "check and time the fused ops",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="flashbev",
        usage="flashbev VERB [key=value ...]",
        description="Bird's-eye-view perception on nuScenes. `flashbev VERB --help` lists a verb's keys.",
    )
    parser.add_argument("--version", action="version", version=version("flashbev-det"))
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for name, purpose in VERBS.items():
        verbs.add_parser(name, help=purpose)
    verb = parser.parse_args(sys.argv[1:2]).verb
    del sys.argv[1]
    # As `python -m` would, which is how Lightning starts the other processes of a distributed run.
    runpy.run_module(f"flashbev_det.cli.{verb}", run_name="__main__", alter_sys=True)
