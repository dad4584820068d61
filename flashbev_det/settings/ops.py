"""The `ops` group: which implementation of each op runs. Weights do not depend on it."""

from dataclasses import dataclass
from typing import Any, Literal

from flashbev_det.settings.schema import key

SWITCHES = ("view_transform", "cross_attention", "sparse_conv", "branches", "decode", "nms")


def _switch(description: str) -> Any:
    return key(description, "fused", choices=("fused", "tensorized"))


@dataclass
class Ops:
    view_transform: str = _switch("How image features are sampled into the grid.")
    sparse_conv: str = key("How sparse convolutions run.", "fused", choices=("fused", "spconv", "tensorized"))
    branches: str = _switch("How a sparse head's score and box branches run at inference.")
    decode: str = _switch("How the best candidates are selected and decoded into boxes.")
    nms: str = _switch("How overlapping boxes are suppressed.")
    row_selective: bool = key("Whether the box branches run only on the selected candidates.", True)
    cross_attention: str = _switch("How model/view=cross_attention samples the images.")

    def backend(self, op: str) -> Literal["fused", "tensorized"]:
        return getattr(self, op)


TENSORIZED = Ops(**dict.fromkeys(SWITCHES, "tensorized"), row_selective=False)
