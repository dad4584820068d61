"""These are the sums of rows in plain PyTorch."""

import torch
from torch import Tensor


def sum_rows(rows: Tensor, members: Tensor) -> Tensor:
    """Add each row to its group. One more group takes the rows that are in none."""
    count = len(members)
    groups = torch.arange(count, device=rows.device)[:, None].expand_as(members)
    group_of = groups.new_full((len(rows) + 1,), count).index_put((members,), groups)[:-1]
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return wide.new_zeros(count + 1, rows.shape[1]).index_add(0, group_of, wide)[:-1].to(rows.dtype)
