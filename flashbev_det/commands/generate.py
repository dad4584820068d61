"""`flashbev generate`."""

import shlex
from pathlib import Path

from flashbev_det.settings.verbs import Generate
from flashbev_det.synthetic.world import generate_world


def main(settings: Generate, output_dir: Path) -> None:
    generate_world(output_dir, settings)
    print(f"Wrote a synthetic dataset. Use it with data.root={shlex.quote(str(output_dir))}")
