"""Seeded random graphs of sound and unsound steps, against plain evaluation."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from selective_helpers import Wired, noise, work_saved
from torch import nn

from flashbev_det.selective import optimize

# Each takes the module and two earlier maps (B, 4, H, W), and gives another.
LOCAL = [
    lambda m, a, b: m.c3(a),
    lambda m, a, b: m.c3(a).relu_(),
    lambda m, a, b: m.c1(a).add_(b),
    lambda m, a, b: m.wide(a),
    lambda m, a, b: m.bn(a),
    lambda m, a, b: m.fc(a.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    lambda m, a, b: m.ln(a.transpose(1, 3)).transpose(1, 3),
    lambda m, a, b: m.bn1(a.movedim(1, -1).reshape(-1, 4)).view(a.shape[0], *a.shape[2:], 4).movedim(-1, 1),
    lambda m, a, b: m.c1d(a.flatten(2)).unflatten(2, a.shape[2:]),
    lambda m, a, b: torch.einsum("bchw,dc->bdhw", a, m.fc.weight),
    lambda m, a, b: a * b.tanh(),
    lambda m, a, b: torch.where(a > b, a, 2 * b),
    lambda m, a, b: a.softmax(1) + F.normalize(b, dim=1),
    lambda m, a, b: a - b.mean(1, keepdim=True),
    lambda m, a, b: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda m, a, b: torch.cat(a.chunk(2, 1)[::-1], 1),
    lambda m, a, b: torch.stack([a, b], 2).amax(2),
    lambda m, a, b: torch.stack([a.unbind(1)[2], b[:, 0], *a.unbind(1)[:2]], 1),
    lambda m, a, b: a + m.fc.bias[:, None, None],
    lambda m, a, b: a.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2),
    lambda m, a, b: F.dropout(F.silu(a), training=False),
]
SPREAD = [
    lambda m, a, b: a + b.mean((2, 3), keepdim=True),
    lambda m, a, b: a + b[0],
    lambda m, a, b: a * b[:, :, :1],
    lambda m, a, b: a.softmax(2),
    lambda m, a, b: a.cumsum(0),
    lambda m, a, b: a.flip(3),
    lambda m, a, b: a.mT.reshape(a.shape),
    lambda m, a, b: a.permute(0, 2, 3, 1).reshape(a.shape),
    lambda m, a, b: torch.cat([a[:, :, 1:], b[:, :, :1]], 2),
    lambda m, a, b: F.dropout(a, 0.3, training=True),
    lambda m, a, b: F.group_norm(a, 2),
    lambda m, a, b: a.mul_(0.5),
    lambda m, a, b: (a[:, :, 0].neg_(), b + 1)[1],
]
# Each takes a map and the best cells (B, K).
READS = [
    lambda a, cells: a.flatten(2).gather(2, cells[:, None].expand(-1, 4, -1)),
    lambda a, cells: a.flatten(2).mT.take_along_dim(cells[..., None], 1),
    lambda a, cells: a[torch.arange(a.shape[0])[:, None], :, cells // a.shape[3], cells % a.shape[3]],
    lambda a, cells: a[:, :, cells[0] // a.shape[3], cells[0] % a.shape[3]],
    lambda a, cells: a[-1].flatten(1).index_select(1, cells[0]),
    lambda a, cells: a[:, :, cells // a.shape[3]],
    lambda a, cells: a.flatten(2)[..., cells[0]][..., cells[0].argsort()[:2]],
]


def random_head(seed):
    draw = random.Random(seed)
    steps = [
        (
            draw.choice(SPREAD if draw.random() < 0.15 else LOCAL),
            max(0, made - draw.randrange(2)),
            draw.randint(0, made),
        )
        for made in range(draw.randint(4, 9))
    ]
    ranked = draw.choice([0, 0, draw.randrange(len(steps))])
    reads = [(draw.choice(READS), -1), (draw.choice(READS), draw.randrange(len(steps)))]

    def wiring(m, x):
        values = [x]
        for step, a, b in steps:
            values.append(step(m, values[a], values[b]))
        cells = m.rank(values[ranked]).flatten(1).topk(3).indices
        return [read(m.last(values[value]), cells) for read, value in reads]

    return Wired(
        wiring,
        rank=nn.Conv2d(4, 1, 1),
        last=nn.Conv2d(4, 4, 1),
        c1=nn.Conv2d(4, 4, 1),
        c3=nn.Conv2d(4, 4, 3, padding=1),
        wide=nn.Conv2d(4, 4, (1, 3), padding=(0, 2), dilation=2),
        c1d=nn.Conv1d(4, 4, 1),
        fc=nn.Linear(4, 4),
        bn=nn.BatchNorm2d(4),
        bn1=nn.BatchNorm1d(4),
        ln=nn.LayerNorm(4),
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLASHBEV_RANDOM_GRAPHS", 30))))
def test_gives_what_plain_evaluation_gives(seed):
    torch.manual_seed(seed)
    plain = random_head(seed)
    optimized = optimize(plain, noise(2, 4, 5, 7))
    assert optimized.plan.deferred
    work_saved(plain, optimized, noise(2, 4, 5, 7))
    work_saved(plain, optimized, noise(3, 4, 6, 3))
