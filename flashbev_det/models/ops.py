"""The `ops` config group: which form of each op runs. Weights do not depend on it."""

from dataclasses import dataclass
from typing import cast

import torch

from flashbev_det.errors import require
from flashbev_det.models.sparse import uses_spconv
from flashbev_ops.backend import Backend, uses_kernels

_SWITCHES = ("view_transform", "cross_attention", "sparse_conv", "branches", "decode", "nms")


@dataclass
class Ops:
    view_transform: str = "fused"
    sparse_conv: str = "fused"
    branches: str = "fused"
    decode: str = "fused"
    nms: str = "fused"
    row_selective: bool = True
    cross_attention: str = "fused"

    def __post_init__(self) -> None:
        for op in _SWITCHES:
            value = getattr(self, op)
            require(value in ("fused", "tensorized"), f"ops.{op} must be fused or tensorized, not {value}")

    def backend(self, op: str) -> Backend:
        return cast(Backend, getattr(self, op))

    def describe(self, device: torch.device) -> str:
        """What really runs on `device`."""
        forms = {op: "Triton" if uses_kernels(self.backend(op), device) else "PyTorch" for op in _SWITCHES}
        if self.view_transform == "fused" and forms["view_transform"] == "PyTorch":
            forms["view_transform"] = "gather of visible samples"
        forms["sparse_conv"] = "spconv" if uses_spconv(self.backend("sparse_conv"), device) else "PyTorch"
        forms["row_selective"] = str(self.row_selective).lower()
        return ", ".join(f"{op}: {form}" for op, form in forms.items())


TENSORIZED = Ops(**dict.fromkeys(_SWITCHES, "tensorized"), row_selective=False)
