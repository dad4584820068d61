"""The settings of `flashbev import`."""

from dataclasses import dataclass

from flashbev_det.settings.schema import key


@dataclass(kw_only=True)
class Import:
    source: str = key("The folder of your recordings.")
    format: str = key("Its layout.", choices=("folder", "kitti"))
