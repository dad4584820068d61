"""`flashbev import` turns a folder of recordings into a dataset, and draws one frame of it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from flashbev_det.cli.program import run_verb
from flashbev_det.core.errors import require
from flashbev_det.core.files import Outputs, replacing_together
from flashbev_det.data.importers import kitti, summary
from flashbev_det.data.importers.dataset import dataset_folders, write_dataset
from flashbev_det.data.importers.folder import read_folder, without_unlabelled
from flashbev_det.data.importers.radars import prepare_radars
from flashbev_det.data.importers.recordings import Recordings
from flashbev_det.data.importers.splits import split_scenes
from flashbev_det.data.importers.sustechpoints import read_sustechpoints
from flashbev_det.data.sensors.lidar import ScanLayout
from flashbev_det.data.tables.labelled import parse_region
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.splits import select_split
from flashbev_det.data.tables.writer import new_dataset
from flashbev_det.settings.data import SensorSource
from flashbev_det.settings.verbs import Import
from flashbev_det.viz.picture import draw_scene
from flashbev_det.viz.recorded import recorded_scenes


def main(settings: Import, output_dir: Path) -> None:
    scans = settings.data.source()
    recordings = _read(settings)
    has_bare_scans = any(scan.path.suffix == ".bin" for scan in recordings.frames[0].lidars.values())
    if settings.format == "kitti" or (settings.format == "sustechpoints" and has_bare_scans):
        scans.scan_columns = scans.scan_columns or kitti.SCAN_COLUMNS
    splits = split_scenes(recordings, settings.val_share)

    picture = output_dir / "import.png"
    with new_dataset(output_dir, dataset_folders(recordings)) as root:
        index = write_dataset(root, recordings, splits, ScanLayout.of(scans))
        drawn = _draw_fullest_frame(index)
        with replacing_together(output_dir, Outputs([picture.name])) as folder:
            drawn.save(folder / picture.name)
    print(summary.describe(index, splits), "", *summary.remarks(recordings, index, splits), sep="\n")
    print(f"Dataset: {output_dir}\nSee that the boxes fit the sensors in {picture}. Then:")
    print(f"  {summary.next_command(output_dir, splits)}")


def _read(settings: Import) -> Recordings:
    source = Path(settings.source).expanduser()
    if settings.format == "kitti":
        recordings = kitti.read_kitti(source, settings.lidar_height)
    elif settings.format == "sustechpoints":
        recordings = read_sustechpoints(source)
    else:
        recordings = read_folder(source)
    kinds = {each.modality for frame in recordings.frames for each in frame.captures.values()}
    require(
        "lidar" in kinds or settings.data.source() == SensorSource(),
        f"{source} has no scans, so a scan's layout has no effect",
    )
    if settings.labelled is not None:
        region = parse_region(settings.labelled)
        require(
            "camera" in kinds or not region.cameras, f"labelled is the cameras' view, but {source} has none"
        )
        recordings = replace(recordings, labelled=region)
    prepare_radars(recordings.frames)
    # In the other layouts, an empty label file tells a frame without objects from an unlabelled one.
    is_settled = settings.format != "folder" or settings.empty_frames
    return recordings if is_settled else without_unlabelled(recordings)


def _draw_fullest_frame(index: Index) -> Image.Image:
    frames = index.keyframes
    boxes = index.annotations.boxes
    fullest = np.bincount(boxes.sample).argmax()
    split = select_split(index, [str(frames.scene[fullest])])
    sample = int((split.keyframes.token == frames.token[fullest]).argmax())
    return draw_scene(next(recorded_scenes(split, [sample], identities=False)))


if __name__ == "__main__":
    run_verb("import")
