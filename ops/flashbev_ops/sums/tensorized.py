"""These are the sums of rows in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def sum_rows(rows: Tensor, members: Tensor) -> Tensor:
    """An empty place reads an extra row of zeros, whose gradient is skipped."""
    return F.embedding(members, F.pad(rows, (0, 0, 0, 1)), padding_idx=len(rows)).sum(1)
