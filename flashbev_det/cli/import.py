"""`flashbev import` turns recordings into a dataset, and draws one frame of it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from flashbev_det.cli.program import run_verb
from flashbev_det.core.errors import require
from flashbev_det.core.files import Outputs, replacing_together, scratch_folder
from flashbev_det.data.importers import summary
from flashbev_det.data.importers.dataset import dataset_folders, write_dataset
from flashbev_det.data.importers.formats import FORMATS, Request, format_of, read_recordings
from flashbev_det.data.importers.labelling import with_labels, without_unlabelled
from flashbev_det.data.importers.radars import prepare_radars
from flashbev_det.data.importers.recordings import Recordings
from flashbev_det.data.importers.splits import split_scenes
from flashbev_det.data.sensors.lidar import ScanLayout
from flashbev_det.data.tables.labelled import parse_region
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.splits import select_split
from flashbev_det.data.tables.writer import VERSION, new_dataset, require_unused
from flashbev_det.settings.data import SensorSource
from flashbev_det.settings.verbs import Import
from flashbev_det.viz.picture import draw_scene
from flashbev_det.viz.recorded import recorded_scenes


def main(settings: Import, output_dir: Path) -> None:
    require_unused(output_dir, [VERSION])  # Reading a bag may take minutes.
    picture = output_dir / "import.png"
    with scratch_folder(output_dir) as scratch:
        recordings = _read(settings, scratch)
        splits = split_scenes(recordings, settings.val_share)
        layout = SensorSource(
            scan_columns=settings.data.scan_columns or recordings.scan_columns,
            scan_dtype=settings.data.scan_dtype or recordings.scan_dtype,
        )
        with new_dataset(output_dir, dataset_folders(recordings)) as root:
            index = write_dataset(root, recordings, splits, ScanLayout.of(layout))
            drawn = _draw_fullest_frame(index)
            with replacing_together(output_dir, Outputs([picture.name])) as folder:
                drawn.save(folder / picture.name)
    print(
        summary.describe(index, splits), "", *summary.remarks(output_dir, recordings, index, splits), sep="\n"
    )
    what = "the boxes fit the sensors" if len(recordings.boxes) else "the sensors agree"
    print(f"Dataset: {output_dir}\nSee that {what} in {picture}. Then:")
    print(f"  {summary.next_command(output_dir, index, splits)}")


def _read(settings: Import, scratch: Path) -> Recordings:
    source = Path(settings.source).expanduser()
    name = settings.format or format_of(source)
    lists_labelled = FORMATS[name].lists_labelled
    require(
        not (settings.empty_frames and lists_labelled),
        f"empty_frames has no effect on the format {name}, which tells an empty frame from an unlabelled one",
    )
    recordings = read_recordings(name, Request(source, settings, scratch))
    if settings.labels is not None:
        recordings = with_labels(recordings, Path(settings.labels).expanduser())
    kinds = {each.modality for frame in recordings.frames for each in frame.captures.values()}
    require(
        ("lidar" in kinds and not recordings.is_unpacked) or settings.data.source() == SensorSource(),
        f"{source} has no scans of bare numbers, so a scan's layout has no effect",
    )
    if settings.labelled is not None:
        region = parse_region(settings.labelled)
        require(
            "camera" in kinds or not region.cameras, f"labelled is the cameras' view, but {source} has none"
        )
        recordings = replace(recordings, labelled=region)
    prepare_radars(recordings.frames)
    keeps_all = lists_labelled or settings.empty_frames or not len(recordings.boxes)
    return recordings if keeps_all else without_unlabelled(recordings)


def _draw_fullest_frame(index: Index) -> Image.Image:
    """Draw the frame with the most boxes, or without any boxes the first with the most images."""
    frames = index.keyframes
    boxes = index.annotations.boxes
    fullest = (np.bincount(boxes.sample) if len(boxes) else (frames.image_file != b"").sum(1)).argmax()
    split = select_split(index, [str(frames.scene[fullest])])
    sample = int((split.keyframes.token == frames.token[fullest]).argmax())
    return draw_scene(next(recorded_scenes(split, [sample], identities=False)))


if __name__ == "__main__":
    run_verb("import")
