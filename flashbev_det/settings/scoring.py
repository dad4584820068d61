"""The `scoring` group. Its defaults are the official nuScenes protocol."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Scoring:
    pass
