"""`flashbev show` draws a dataset's samples, as they are recorded or as a training run's model gets them."""

from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.core.files import replacing_together
from flashbev_det.data.tables.root import check_classes, open_data, with_defaults
from flashbev_det.data.tables.splits import select_split
from flashbev_det.data.tables.usable import check_lenses
from flashbev_det.settings.data import SampleChoice
from flashbev_det.settings.verbs import Show, ShowTraining
from flashbev_det.viz.frame_writer import (
    VIEWER_FILE,
    chosen_samples,
    chosen_scenes,
    frame_writer,
    require_viewer,
)
from flashbev_det.viz.recorded import recorded_scenes
from flashbev_det.viz.scene import Scene
from flashbev_det.viz.video import USUAL_RATE, frame_rate


def main(settings: Show | ShowTraining, output_dir: Path) -> None:
    if settings.rerun:
        require_viewer()
    if isinstance(settings, ShowTraining):
        scenes, count, rate = _training_samples(settings)
    else:
        scenes, count, rate = _recorded_samples(settings.data)
    with (
        replacing_together(output_dir, written.SHOW, ["000.png", *[VIEWER_FILE] * settings.rerun]) as folder,
        frame_writer(folder, settings.video, count, rate, rerun=settings.rerun) as writer,
    ):
        for scene in tqdm(scenes, "Drawing", count, unit="sample", disable=None):
            writer.add(scene)
    print(f"Outputs: {output_dir}")


def _recorded_samples(choice: SampleChoice) -> tuple[Iterator[Scene], int, float]:
    """Return the chosen samples as they were recorded, their number, and their frames a second."""
    index = open_data(choice)
    check_classes(index)
    split = select_split(index, chosen_scenes(choice, index))
    samples = chosen_samples(choice, split)
    check_lenses(split, samples)
    rate = frame_rate(split.keyframes.scene[samples], split.keyframes.timestamp[samples] / 1e6)
    return recorded_scenes(split, samples, identities=choice.scene is not None), len(samples), rate


def _training_samples(settings: ShowTraining) -> tuple[Iterator[Scene], int, float]:
    """Return the samples as a run's model gets them, their number, and their frames a second."""
    # These load torch and timm, which recorded samples do not need.
    from flashbev_det.data.building import training_dataset
    from flashbev_det.parts.build import build_model
    from flashbev_det.viz.augmented import chosen_positions, keeping_labels, training_scenes

    data = with_defaults(settings.data)
    index = open_data(data)
    check_classes(index)
    needs = keeping_labels(build_model(settings.model, data.classes, pretrained=False).needs())
    dataset = training_dataset(index, data, needs)
    chosen = chosen_positions(settings.data, dataset.split)
    count = settings.samples or len(chosen) or data.batch_size
    return training_scenes(dataset, chosen, count, settings.seed), count, USUAL_RATE


if __name__ == "__main__":
    run_verb("show")
