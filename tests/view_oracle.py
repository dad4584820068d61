"""The view transform's definition, written out in float64 numpy as a matrix, and rigs to try it on."""

import itertools

import numpy as np
import torch
from scipy.sparse import coo_matrix

EDGE = 1e-3  # Pixels. Nearer to a view's edge, rounding may decide whether a camera sees a voxel.


def random_rig(batch, cameras, height, width, seed=0):
    """(B, N, 3, 4): cameras near the origin that look outwards, overlap, and are tilted a little."""
    rng = np.random.default_rng(seed)
    rig = np.zeros((batch, cameras, 3, 4))
    for sample, camera in np.ndindex(batch, cameras):
        yaw = 2 * np.pi * camera / cameras + rng.normal(0, 0.2)
        ahead = np.array([np.cos(yaw), np.sin(yaw), rng.normal(0, 0.05)])
        right = np.array([np.sin(yaw), -np.cos(yaw), rng.normal(0, 0.05)])
        rotation = np.stack([right, np.cross(ahead, right), ahead])
        intrinsics = np.array(
            [[0.5 * width, 0, width / 2 - 0.4], [0, 0.9 * height, height / 2 - 0.6], [0, 0, 1]]
        )
        rig[sample, camera] = intrinsics @ np.column_stack([rotation, -rotation @ rng.normal(0, 0.4, 3)])
    return torch.tensor(rig, dtype=torch.float32)


def sampling_matrix(rig, grid, height, width, margin):
    """One sample's (Z * X * Y, N * H * W) weights, and which voxels (Z, X, Y) are clear of every edge."""
    x, y, z = (np.linspace(low, high, 2 * cells + 1)[1::2] for low, high, cells in (grid.x, grid.y, grid.z))
    z, x, y = np.meshgrid(z, x, y, indexing="ij")
    points = np.stack([x, y, z, np.ones_like(x)]).reshape(4, -1)
    u, v, depth = (rig.double().cpu().numpy() @ points).swapaxes(0, 1)
    with np.errstate(all="ignore"):
        u, v = u / depth, v / depth
    inset = np.minimum(np.minimum(u, width - 1 - u), np.minimum(v, height - 1 - v)) + margin
    seen = (depth > 0) & (inset > 0)
    clear = ~((depth > 0) & (np.abs(inset) < EDGE)).any(0)

    camera, voxel = seen.nonzero()
    u, v = u[seen], v[seen]
    matrix = coo_matrix((points.shape[1], len(rig) * height * width))
    for column, row in itertools.product((np.floor(u), np.floor(u) + 1), (np.floor(v), np.floor(v) + 1)):
        weight = (1 - np.abs(u - column)) * (1 - np.abs(v - row)) / seen.sum(0)[voxel]
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        pixel = ((camera * height + row) * width + column).astype(int)
        matrix += coo_matrix((weight[inside], (voxel[inside], pixel[inside])), matrix.shape)
    return matrix, clear.reshape(x.shape)


def expected(features, rig, grid, height="sum", margin=0.5):
    """The result, a mask of its entries that are clear of edges, and a function for the gradient."""
    batch, cameras, channels, H, W = features.shape
    matrices, clear = zip(*(sampling_matrix(one, grid, H, W, margin) for one in rig), strict=True)
    tables = features.detach().double().cpu().movedim(2, -1).reshape(batch, -1, channels).numpy()
    clear = torch.tensor(np.stack(clear))[:, None]
    volume = np.stack([(matrix @ table).T for matrix, table in zip(matrices, tables, strict=True)])
    volume = torch.tensor(volume).unflatten(2, clear.shape[2:])

    def gradient(cotangent):
        cotangent = cotangent.double().cpu()
        full = (
            (cotangent if height == "stack" else cotangent[:, :, None])
            .expand(volume.shape)
            .flatten(2)
            .numpy()
        )
        rows = np.stack([matrix.T @ grad.T for matrix, grad in zip(matrices, full, strict=True)])
        return torch.tensor(rows).view(batch, cameras, H, W, channels).movedim(-1, 2)

    return (volume, clear, gradient) if height == "stack" else (volume.sum(2), clear.all(2), gradient)
