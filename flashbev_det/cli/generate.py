"""`flashbev generate` writes a synthetic dataset in nuScenes' format."""

import shlex
from pathlib import Path

from flashbev_det.cli.program import run_verb
from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.settings.verbs import Generate


def main(settings: Generate, output_dir: Path) -> None:
    generate_world(output_dir, settings)
    print(f"Wrote a synthetic dataset. Use it with data.root={shlex.quote(str(output_dir))}")


if __name__ == "__main__":
    run_verb("generate")
