"""Small conveniences over torch."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

_ACTIVATIONS = {"relu": nn.ReLU, "elu": nn.ELU, "tanh": nn.Tanh}


def build_mlp(
    input_dim: int, hidden_dim: int, output_dim: int, hidden_depth: int, act_name: str = "relu"
) -> nn.Sequential:
    """A perceptron with `hidden_depth` hidden layers, each followed by "relu", "elu" or "tanh", and a linear output."""
    if act_name not in _ACTIVATIONS:
        raise NotImplementedError(f"Unknown activation {act_name!r}; choose from {list(_ACTIVATIONS)}.")
    if hidden_depth < 0:
        raise ValueError(f"hidden_depth counts layers, and cannot be {hidden_depth}.")
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([input_dim, *[hidden_dim] * hidden_depth, output_dim]):
        layers += [nn.Linear(inputs, outputs), _ACTIVATIONS[act_name]()]
    return nn.Sequential(*layers[:-1])


def gather_from_rows_cols(matrix: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """out[b, p] = matrix[b, rows[b, p], cols[b, p]], for a (B, R, C) matrix and (B, P) indices."""
    if matrix.ndim != 3 or rows.ndim != 2 or cols.ndim != 2:
        raise ValueError(
            "gather_from_rows_cols takes a (B, R, C) matrix and (B, P) rows and columns, but got shapes "
            f"{tuple(matrix.shape)}, {tuple(rows.shape)} and {tuple(cols.shape)}."
        )
    return matrix[torch.arange(len(matrix), device=matrix.device)[:, None], rows, cols]
