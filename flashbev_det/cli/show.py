"""`flashbev show`."""

from pathlib import Path

from tqdm import tqdm

from flashbev_det.cli.album import Album, Choice
from flashbev_det.cli.program import Config, required, run
from flashbev_det.data.settings import SourceSettings
from flashbev_det.data.splits import select_split
from flashbev_det.errors import parse_fields
from flashbev_det.inference.scenes import sample_scene


def show(config: Config, output_dir: Path) -> None:
    required(config, "data.root", "the nuScenes folder")
    data, choice = (
        parse_fields(SourceSettings, config["data"], "data"),
        parse_fields(Choice, config["data"], "data"),
    )
    album, index = Album(output_dir, config["video"]), data.open()
    split = select_split(index, choice.scenes(index, data.split), images=bool(index.cameras))
    for sample in tqdm(choice.samples(split), "Drawing", unit="sample", disable=None):
        album.add(sample_scene(split, sample))
    album.finish()
    print(f"Outputs: {output_dir}")


if __name__ == "__main__":
    run("show", show)
