"""Where an export for a fixed rig finds its calibration in a dataset."""

from dataclasses import dataclass

from flashbev_det.settings.data import StoredSamples
from flashbev_det.settings.schema import key


@dataclass(kw_only=True)
class RigSample:
    """Any of these keys fixes the rig."""

    root: str | None = key("A dataset whose calibration to fix in the file; by default as in training.", None)
    version: str | None = key("That dataset's folder of tables; by default as in training.", None)
    sample: str | None = key("The sample whose calibration to fix; by default the dataset's first.", None)
    scene: str | None = key("The scene whose calibration to fix, in place of a sample.", None)
    cameras: list[str] | None = key("The fixed rig's cameras, in order; by default as in training.", None)

    def __post_init__(self) -> None:
        self.as_samples()  # It checks the keys against each other.

    def as_samples(self) -> StoredSamples:
        return StoredSamples(**vars(self))
