"""The axes along which torch's functions move or combine entries, for those whose result's shape does not show it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from solver._program.indexing import INDEXES_ALONG

_ALL = None
# For each function, the position of the argument that names the axes, and its default.
_ALONG: dict[str, tuple[int, Any]] = {
    name: place
    for names, place in [
        ("cumsum cumprod cummax cummin logcumsumexp softmax softmin log_softmax flip", (1, _ALL)),
        ("special_softmax special_log_softmax fft_fftshift fft_ifftshift " + " ".join(INDEXES_ALONG), (1, _ALL)),
        ("sort argsort glu", (1, -1)),
        ("select_scatter slice_scatter", (2, 0)),
        ("roll take_along_dim gradient fft_fftn fft_ifftn fft_rfftn fft_irfftn", (2, _ALL)),
        ("diff linalg_cross fft_fft fft_ifft fft_rfft fft_irfft fft_hfft fft_ihfft", (2, -1)),
        ("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_hfft2 fft_ihfft2", (2, (-2, -1))),
        ("rot90 diagonal", (2, (0, 1))),
        ("normalize", (2, 1)),
        ("gumbel_softmax", (4, -1)),
    ]
    for name in names.split()
}
_FIXED: dict[str, Any] = {
    name: axes
    for names, axes in [
        ("msort flipud", 0),
        ("fliplr local_response_norm channel_shuffle native_channel_shuffle", 1),
        ("diagonal_scatter unique unique_consecutive fft_hfftn fft_ihfftn", _ALL),
        ("tril triu diag pinverse svd qr grid_sample scaled_dot_product_attention linalg_diagonal", (-2, -1)),
        ("linalg_pinv linalg_svd linalg_svdvals linalg_qr linalg_lu linalg_lu_factor linalg_lstsq", (-2, -1)),
        ("take put index_put masked_scatter as_strided fill_diagonal renorm", _ALL),
        ("multi_head_attention_forward lstm gru rnn_tanh rnn_relu", _ALL),
    ]
    for name in names.split()
}
_TABLES = {"embedding", "embedding_bag", "bucketize", "isin"}  # Any entry may read all of their second tensor.


def working_axes(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], operand: int, shape: Sequence[int]
) -> Collection[int]:
    """The axes of a call's tensor number `operand` along which it works. A few functions are said to use more."""
    axes: Any = ()
    if name in _TABLES:
        axes = _ALL if operand == 1 else ()
    elif operand > 0 and (name in INDEXES_ALONG or name in ("take", "take_along_dim", "grid_sample")):
        axes = ()
    elif name in _ALONG or name == "cross":
        position, default = _ALONG.get(name) or (2, list(shape).index(3) if 3 in shape else _ALL)
        named = [value for key, value in kwargs.items() if key.startswith(("dim", "axis")) and value is not None]
        given = named or list(args[position : None if name in ("flip", "diagonal") else position + 1])
        axes = [axis for value in given for axis in (value if isinstance(value, (list, tuple)) else [value])]
        if not axes or not all(type(axis) is int for axis in axes) or (name == "diagonal" and len(axes) < 2):
            axes = default if not axes else _ALL
    elif name in _FIXED:
        axes = _FIXED[name]
    elif name == "searchsorted" and operand == 0:
        axes = -1
    elif name == "batch_norm" and kwargs.get("training", args[5] if len(args) > 5 else False):
        axes = _ALL
    elif name in ("group_norm", "instance_norm"):
        axes = range(1 if name == "group_norm" else 2, len(shape))
    elif name == "interpolate":
        axes = range(2, len(shape))
    elif name == "pad":
        axes = range(-(len(args[1] if len(args) > 1 else kwargs["pad"]) // 2), 0)
    elif spatial := re.search(r"(?:conv|pool)\w*?(\d)d", name):
        axes = range(-int(spatial[1]), 0)
    if axes is _ALL:
        return range(len(shape))
    return {axis % len(shape) for axis in ([axes] if isinstance(axes, int) else axes)}
