"""What the verbs that start from a checkpoint share."""

from flashbev_det.cli.program import Config, required
from flashbev_det.data.root import Index
from flashbev_det.data.settings import DataSettings, parse_data


def checkpoint_path(config: Config) -> str:
    return str(required(config, "checkpoint", "a file written by flashbev train or convert"))


def open_stored_data(trained_on: Config, given: Config) -> tuple[DataSettings, Index]:
    """A checkpoint's `data` settings under those `given`, in which null keeps the stored one."""
    given = {key: value for key, value in given.items() if value is not None}
    data = {**trained_on, "version": None, "split": None, **given}
    required({"data": data}, "data.root", "the nuScenes folder")
    settings = parse_data(data)
    return settings, settings.open(preferred=trained_on["version"])
