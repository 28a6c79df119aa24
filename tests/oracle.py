"""The products' meaning, as NumPy loops in float64. It shares no code with the package."""

import numpy as np


def wide(array):
    return np.asarray(array).astype(np.float64)


def dense(x, w):
    return wide(x) @ wide(w)


def row_experts(rows, experts, *, sizes=None, offsets=None, ids=None, active=None):
    """Each row's expert, or -1. Bad offsets become their running maximum, clipped to the rows."""
    if offsets is None:
        offsets = [0]
        for size in sizes:
            offsets.append(offsets[-1] + int(size))
    owner = np.full(rows, -1)
    start = min(max(int(offsets[0]), 0), rows)
    for group, offset in enumerate(offsets[1:]):
        end = min(max(int(offset), start), rows)
        expert = group if ids is None else int(ids[group])
        if 0 <= expert < experts and (active is None or group < active):
            owner[start:end] = expert
        start = end
    return owner


def grouped(x, w, owner, splits=()):
    """`w` is [E, K, N]. Rows with no expert are 0."""
    x, w = wide(x), wide(w)
    planes = x if x.ndim == 3 else x[:, None]
    columns = np.arange(w.shape[2])
    plane_of_column = sum((columns >= split for split in splits), np.zeros_like(columns))
    out = np.zeros((len(x), w.shape[2]))
    for row, expert in enumerate(owner):
        if expert >= 0:
            out[row] = (planes[row] @ w[expert])[plane_of_column, columns]
    return out


def outer_sums(left, right, owner, experts):
    """The gradient of `grouped` by `w`, if `left` is `x` and `right` is the cotangent."""
    return np.stack([dense(left[owner == expert].T, right[owner == expert]) for expert in range(experts)])


def filled(result, owner, fill):
    return np.where(owner[:, None] >= 0, result, wide(fill))


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def swiglu(gate, up, alpha=1.0, limit=np.inf, up_shift=0.0):
    gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    return gate * sigmoid(alpha * gate) * (up + up_shift)
