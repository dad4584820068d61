"""The settings of `flashbev show`."""

from dataclasses import dataclass
from typing import Any

from flashbev_det.errors import require
from flashbev_det.settings.data import DataSettings, SampleChoice
from flashbev_det.settings.limits import check_limits
from flashbev_det.settings.schema import Config, key


def video_key() -> Any:
    return key("The film of a scene's pictures; null for none.", None, choices=("gif", "mp4"))


@dataclass(kw_only=True)
class Show:
    data: SampleChoice
    video: str | None = video_key()


@dataclass(kw_only=True)
class TrainingSamples(DataSettings, SampleChoice):
    sample: str | None = key("One sample of the training split, in place of the run's first ones.", None)
    scene: str | None = key("One scene of the training split, in place of the run's first samples.", None)


@dataclass(kw_only=True)
class ShowTraining:
    """The other form of the verb, which has those keys of `flashbev train` that decide what a model gets."""

    data: TrainingSamples
    model: Config
    seed: int = key("Seeds the order and the augmentation, as in training.", limits=(0, 2**31 - 1))
    samples: int | None = key(
        "How many pictures to draw; by default one batch, or each chosen sample once.", None, limits=(1, 1000)
    )
    video: str | None = video_key()

    def __post_init__(self) -> None:
        require(self.data.split is None, "data.split has no effect on training samples: set data.train_split")
        check_limits(self.model)
