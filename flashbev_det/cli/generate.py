"""`flashbev generate`."""

from pathlib import Path

from flashbev_det.cli.program import Config, run
from flashbev_det.data.synthetic.world import WorldSettings, generate_world
from flashbev_det.errors import parse_settings


def generate(config: Config, output_dir: Path) -> None:
    generate_world(output_dir, parse_settings(WorldSettings, config, ""))
    print(f"Wrote a synthetic dataset. Use it with data.root={output_dir}")


if __name__ == "__main__":
    run("generate", generate)
