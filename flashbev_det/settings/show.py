"""The settings of `flashbev show`."""

from dataclasses import dataclass
from typing import Any

from flashbev_det.settings.data import SampleChoice
from flashbev_det.settings.schema import key


def video_key() -> Any:
    return key("The film of a scene's pictures; null for none.", None, choices=("gif", "mp4"))


@dataclass(kw_only=True)
class Show:
    data: SampleChoice
    video: str | None = video_key()
