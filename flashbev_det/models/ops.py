"""Which form of an op runs depends on the `ops` settings and on the device."""

import torch

from flashbev_det.models.sparse.spconv import check_spconv
from flashbev_det.settings.ops import SWITCHES, TENSORIZED, Ops
from flashbev_ops.lowlevel import uses_kernels

__all__ = ["TENSORIZED", "Ops", "describe_ops"]


def describe_ops(ops: Ops, device: torch.device) -> str:
    """Name the implementation of each op that really runs on `device`."""
    forms = {}
    for op in SWITCHES:
        if getattr(ops, op) == "spconv":
            check_spconv(device.type)
            forms[op] = "spconv"
        else:
            forms[op] = "Triton" if uses_kernels(ops.backend(op), device) else "PyTorch"
    if ops.view_transform == "fused" and forms["view_transform"] == "PyTorch":
        forms["view_transform"] = "gather of visible samples"
    forms["row_selective"] = str(ops.row_selective).lower()
    return ", ".join(f"{op}: {form}" for op, form in forms.items())
