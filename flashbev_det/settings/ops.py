"""The `ops` group says which implementation of each op runs. Weights do not depend on it."""

from dataclasses import dataclass
from typing import Any, Literal

from omegaconf import BooleanNode, ValidationError

from flashbev_det.core.errors import UserError
from flashbev_det.settings.schema import key

SWITCHES = ("view_transform", "cross_attention", "sparse_conv", "branches", "decode", "nms")  # Of inference.
GRAPH_ONLY = "graph"  # The value of `tuned=` that captures a CUDA graph without compiling.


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
    layers: str = _switch("How training runs the norms, activations and upsampling between convolutions.")

    def backend(self, op: str) -> Literal["fused", "tensorized"]:
        return getattr(self, op)


TENSORIZED = Ops(**dict.fromkeys(SWITCHES, "tensorized"), row_selective=False, layers="tensorized")


def tuned_mode(value: object) -> bool | str:
    """Check `tuned=`, which takes what any other switch takes, or GRAPH_ONLY."""
    if not isinstance(value, str):
        return bool(value)
    try:
        return value if value == GRAPH_ONLY else bool(BooleanNode(value)._value())
    except ValidationError:
        raise UserError(f"tuned must be true, false or {GRAPH_ONLY}, not {value}") from None
