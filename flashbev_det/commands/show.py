"""`flashbev show`."""

import logging
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from flashbev_det.commands import written
from flashbev_det.commands.album import Album, chosen_samples, chosen_scenes
from flashbev_det.data.recordings import check_lenses
from flashbev_det.data.root import check_classes, open_data
from flashbev_det.data.splits import select_split
from flashbev_det.inference.scenes import sample_scene
from flashbev_det.outputs import replacing_together
from flashbev_det.settings.data import SampleChoice
from flashbev_det.settings.show import Show, ShowTraining
from flashbev_det.viz.scene import Scene

log = logging.getLogger(__name__)


def main(settings: Show | ShowTraining, output_dir: Path) -> None:
    if isinstance(settings, ShowTraining):
        from flashbev_det.commands.show_training import training_scenes  # It loads timm and Lightning.

        scenes = training_scenes(settings)
    else:
        scenes = _recorded_scenes(settings.data)
    with replacing_together(output_dir, written.SHOW, ["000.png"]) as folder:
        album = Album(folder, settings.video)
        for scene in scenes:
            album.add(scene)
        album.finish()
    print(f"Outputs: {output_dir}")


def _recorded_scenes(choice: SampleChoice) -> Iterator[Scene]:
    index = open_data(choice)
    check_classes(index)
    split = select_split(index, chosen_scenes(choice, index))
    samples = chosen_samples(choice, split)
    check_lenses(split, samples)
    for sample in tqdm(samples, "Drawing", unit="sample", disable=None):
        scene = sample_scene(split, sample, identities=choice.scene is not None)
        if len(scene.views) < len(split.cameras):
            log.warning(
                "%s: only %d of %d images are there.", scene.title, len(scene.views), len(split.cameras)
            )
        yield scene
