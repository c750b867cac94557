"""A smooth orthonormal frame of a torus's normal spaces.

Parallel transport along each axis in turn gives a frame that comes back rotated. Spreading that
rotation evenly along the axis closes it. The frame as a whole always closes, even where a single
normal direction flips sign on the way round.
"""

import numpy as np
import torch
from scipy.linalg import schur
from torch import Tensor


def orthonormal(vectors: Tensor) -> Tensor:
    """The nearest orthonormal columns."""
    left, _, right = torch.linalg.svd(vectors, full_matrices=False)
    return left @ right


def normal_basis(tangents: Tensor) -> Tensor:
    """A frame (*sizes, state, state − dim) normal to the tangents (*sizes, state, dim)."""
    dim = tangents.shape[-1]
    spaces = torch.linalg.qr(tangents, mode="complete").Q[..., dim:]
    frame = spaces[(0,) * dim]
    for axis in range(dim):
        lines = spaces[(slice(None),) * (axis + 1) + (0,) * (dim - axis - 1)].unbind(axis)
        carried = [frame]
        for space in (*lines[1:], lines[0]):
            carried.append(space @ orthonormal(space.mT @ carried[-1]))
        twist = carried.pop().mT @ frame
        shares = torch.arange(len(lines)).double()[:, None, None] / len(lines)
        frame = torch.stack(carried, axis)
        for turn in _logarithms(twist):
            frame = frame @ torch.matrix_exp((turn[..., None, :, :] * shares).contiguous())
    return frame


def _logarithms(twists: Tensor) -> list[Tensor]:
    """Skew matrices, continuous along the leading axes, whose exponentials give the twists."""
    size = twists.shape[-1]
    if size == 2:
        angles = twists[..., 1, 0].atan2(twists[..., 0, 0]).numpy()
        for axis in range(angles.ndim):
            angles = np.unwrap(angles, axis=axis)
        return [torch.as_tensor(angles)[..., None, None] * twists.new_tensor([[0, -1], [1, 0]])]
    # The principal logarithm jumps at a half turn, so take it about a twist in the middle.
    flat = twists.reshape(-1, size, size)
    middle = flat[(flat * flat.mean(0)).sum((1, 2)).argmax()]
    rest = torch.stack([_logarithm(middle.T @ twist) for twist in flat]).reshape(twists.shape)
    return [_logarithm(middle), rest]


def _logarithm(rotation: Tensor) -> Tensor:
    """The real logarithm of a rotation, half turns included."""
    blocks, basis = schur(rotation.numpy())
    angles = np.arctan2(np.diag(blocks, -1), np.diag(blocks)[:-1]) * (np.diag(blocks, -1) != 0)
    logarithm = np.diag(angles, -1)
    paired = np.append(angles, 0) + np.append(0, angles) != 0
    flips = np.flatnonzero(~paired & (np.diag(blocks) < 0))
    logarithm[flips[1::2], flips[: len(flips) // 2 * 2 : 2]] = np.pi
    return torch.from_numpy(basis @ (logarithm - logarithm.T) @ basis.T)
