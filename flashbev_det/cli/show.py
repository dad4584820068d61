"""`flashbev show`."""

import logging
from pathlib import Path

from tqdm import tqdm

from flashbev_det.cli.album import Album, Choice
from flashbev_det.cli.program import Config, required, run
from flashbev_det.data.settings import SourceSettings
from flashbev_det.data.splits import select_split
from flashbev_det.errors import parse_fields
from flashbev_det.inference.scenes import sample_scene

log = logging.getLogger(__name__)


def show(config: Config, output_dir: Path) -> None:
    required(config, "data.root", "the nuScenes folder")
    data, choice = (
        parse_fields(SourceSettings, config["data"], "data"),
        parse_fields(Choice, config["data"], "data"),
    )
    album, index = Album(output_dir, config["video"]), data.open()
    split = select_split(index, choice.scenes(index, data.split))
    for sample in tqdm(choice.samples(split), "Drawing", unit="sample", disable=None):
        scene = sample_scene(split, sample)
        album.add(scene)
        if len(scene.views) < len(split.cameras):
            log.warning(
                "%s: only %d of %d images are there.", scene.title, len(scene.views), len(split.cameras)
            )
    album.finish()
    print(f"Outputs: {output_dir}")


if __name__ == "__main__":
    run("show", show)
