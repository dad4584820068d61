"""`flashbev show`."""

import logging
from pathlib import Path

from tqdm import tqdm

from flashbev_det.commands.album import Album, chosen_samples, chosen_scenes
from flashbev_det.data.recordings import check_lenses
from flashbev_det.data.root import open_data
from flashbev_det.data.splits import select_split
from flashbev_det.inference.scenes import sample_scene
from flashbev_det.settings.show import Show

log = logging.getLogger(__name__)


def main(settings: Show, output_dir: Path) -> None:
    album, index = Album(output_dir, settings.video), open_data(settings.data)
    split = select_split(index, chosen_scenes(settings.data, index))
    samples = chosen_samples(settings.data, split)
    check_lenses(split, samples)
    for sample in tqdm(samples, "Drawing", unit="sample", disable=None):
        scene = sample_scene(split, sample)
        album.add(scene)
        if len(scene.views) < len(split.cameras):
            log.warning(
                "%s: only %d of %d images are there.", scene.title, len(scene.views), len(split.cameras)
            )
    album.finish()
    print(f"Outputs: {output_dir}")
