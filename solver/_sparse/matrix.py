"""Batched block-sparse matrices: one dense block for each cost, placed by a `Pattern`."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from solver._program import pointwise

from . import backend
from .pattern import Pattern, add_at
from .per_element import PatternPerElement

_WHOLE_SQUARE = 512  # Columns. Products of narrower halves lose more speed than they save work.


@pointwise
def _flushed(x: Tensor) -> Tensor:
    return torch.where(x * x == 0, 0, x)


@pointwise
def _absolute(x: Tensor) -> Tensor:
    return x.abs()


class _BlockMatrix:
    """`stored` holds each group's blocks as they were given, in either of the pattern's layouts."""

    def __init__(self, pattern: Pattern, blocks: Sequence[Tensor]) -> None:
        if len(blocks) != len(pattern.counts) or not blocks:
            raise ValueError(
                f"expected a tensor for each of {len(pattern.counts)} groups (1 or more), got {len(blocks)}"
            )
        self.pattern = pattern
        self.batch = pattern.batch if isinstance(pattern, PatternPerElement) else blocks[0].shape[0]
        self.dtype, self.device = blocks[0].dtype, blocks[0].device
        if self.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"blocks must be float32 or float64, not {self.dtype}")
        self.stored = tuple(blocks)
        for g, block in enumerate(blocks):
            shape, count, width = block.shape, pattern.counts[g], pattern.widths[g]
            if len(shape) != 4 or shape[:2] not in pattern.layouts(g, self.batch) or (count and shape[3] != width):
                raise ValueError(f"group {g} needs blocks ({self.batch}, {count}, rows, {width}), not {tuple(shape)}")
            if block.dtype != self.dtype or block.device != self.device:
                raise ValueError(
                    f"group {g} is {block.dtype} on {block.device}, but group 0 is {self.dtype} on {self.device}"
                )
            if not count:  # The pattern cannot know the width of a group without costs.
                self.stored = (*self.stored[:g], block[..., :0], *self.stored[g + 1 :])

    @property
    def blocks(self) -> tuple[Tensor, ...]:
        """(B, K, rows, d) for each group."""
        return tuple(self.pattern.spread(self.stored))

    def for_kernels(self, parts: Sequence[Tensor] | None = None) -> list[Tensor]:
        """The blocks, or other values for each group, packed and contiguous."""
        return contiguous(self.pattern.packed(self.stored if parts is None else parts))

    def check_vector(self, name: str, vector: Tensor, dtype: torch.dtype | None = None) -> None:
        """Raises unless `vector` is (B, N), on this matrix's device and of its dtype (or the one given)."""
        shape, dtype = (self.batch, self.pattern.size), dtype or self.dtype
        if vector.shape != shape or vector.dtype != dtype or vector.device != self.device:
            raise ValueError(
                f"{name} must be {shape} {dtype} on {self.device}, "
                f"not {tuple(vector.shape)} {vector.dtype} on {vector.device}"
            )

    def _same_unknown(self, g: int) -> Tensor | None:
        """(K, d, d) bool, true where two columns of a cost are one unknown; None if that is only the diagonal."""

        def make() -> Tensor:
            columns = self.pattern.columns(g, self.device)
            return columns[..., :, None] == columns[..., None, :]

        return self.pattern.cached(("same unknown", g, self.device), make) if self.pattern.repeats(g) else None

    def gram_scratch(self) -> int:
        """How many values `gram` needs besides its result."""
        return (self.batch + 2) * sum(block.shape[1] * block.shape[3] ** 2 for block in self.blocks)

    def _sum_squares(self, squares: Sequence[Tensor]) -> Tensor:
        size = self.pattern.size
        total = self.stored[0].new_zeros(self.batch, size * size, dtype=torch.float64)
        for g, square in enumerate(squares):
            columns = self.pattern.columns(g, self.device)
            total = add_at(total, (columns[..., None] * size + columns[..., None, :]).flatten(-3), square.flatten(1))
        return total.view(self.batch, size, size).to(self.dtype)


class BlockJacobian(_BlockMatrix):
    """J, as one (B, K, m, d) tensor for each group of the pattern. As a system to solve it stands for JᵀJ.

    The products run in native code when no gradient is needed, and as differentiable torch operations otherwise.
    """

    def double(self) -> "BlockJacobian":
        """In float64, without the entries whose squares underflow: a column of those is zero in the diagonal too."""
        blocks = [_flushed(block.flatten(1)).reshape(*block.shape) for block in self.stored]
        return BlockJacobian(self.pattern, [block.to(torch.float64) for block in blocks])

    def absolute(self) -> "BlockJacobian":
        """|J|, whose products bound the round-off of J's."""
        return BlockJacobian(self.pattern, [_absolute(x.flatten(1)).reshape(*x.shape) for x in self.stored])

    def _kernels(self, *operands: Tensor) -> backend.Products | None:
        if torch.is_grad_enabled() and any(t.requires_grad for t in (*self.stored, *operands)):
            return None
        return backend.products(self.pattern, self.device)

    def _vector(self) -> Tensor:
        return self.stored[0].new_empty(self.batch, self.pattern.size)

    def _rmatvec(
        self, kernels: backend.Products, rs: Sequence[Tensor], gradient: Tensor | None, diagonal: Tensor | None
    ) -> None:
        kernels.rmatvec(
            self.for_kernels(), self.for_kernels(rs), gradient, diagonal, self.batch, torch.get_num_threads()
        )

    def _check_residuals(self, rs: Sequence[Tensor]) -> None:
        if len(rs) != len(self.stored):
            raise ValueError(f"expected residuals for each of {len(self.blocks)} groups, got {len(rs)}")
        for g, (r, block) in enumerate(zip(rs, self.stored)):
            if r.shape != (shape := (self.batch, self.pattern.counts[g], block.shape[2])):
                raise ValueError(f"group {g} needs residuals {shape}, not {tuple(r.shape)}")

    def matvec(self, x: Tensor) -> tuple[Tensor, ...]:
        """J x: (B, N) to one (B, K, m) tensor for each group."""
        self.check_vector("x", x)
        if kernels := self._kernels(x):
            blocks = self.for_kernels()
            out = [block.new_empty(*block.shape[:3]) for block in blocks]
            kernels.matvec(blocks, x.contiguous(), out, self.batch, torch.get_num_threads())
            return tuple(self.pattern.spread(out))
        return tuple((block * part[:, :, None]).sum(3) for block, part in zip(self.blocks, self.pattern.gather(x)))

    def rmatvec(self, rs: Sequence[Tensor]) -> Tensor:
        """Jᵀ r: one (B, K, m) tensor for each group to (B, N)."""
        self._check_residuals(rs)
        if kernels := self._kernels(*rs):
            gradient = self._vector()
            self._rmatvec(kernels, rs, gradient, None)
            return gradient
        return self.pattern.scatter([(block * r[..., None]).sum(2) for block, r in zip(self.blocks, rs)])

    def diagonal(self) -> Tensor:
        """The diagonal of JᵀJ, (B, N)."""
        if kernels := self._kernels():
            diagonal = self._vector()
            self._rmatvec(kernels, (), None, diagonal)
            return diagonal
        parts = []
        for g, block in enumerate(self.blocks):
            same = self._same_unknown(g)
            parts.append(block.square().sum(2) if same is None else torch.where(same, block.mT @ block, 0).sum(3))
        return self.pattern.scatter(parts).clamp_min(0)  # A repeated block's columns may cancel.

    def rmatvec_and_diagonal(self, rs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Both in one pass."""
        if (kernels := self._kernels(*rs)) is None:
            return self.rmatvec(rs), self.diagonal()
        self._check_residuals(rs)
        gradient, diagonal = self._vector(), self._vector()
        self._rmatvec(kernels, rs, gradient, diagonal)
        return gradient, diagonal

    def pull_back_diagonal(self, cotangent: Tensor) -> list[Tensor]:
        """The blocks' cotangents, from that of `diagonal`."""
        cotangents = []
        for g, (block, part) in enumerate(zip(self.blocks, self.pattern.gather(2 * cotangent))):
            same = self._same_unknown(g)
            cotangents.append((block if same is None else block @ same.to(part.dtype)) * part[:, :, None])
        return cotangents

    def outer(self, us: Sequence[Sequence[Tensor]], vs: Sequence[Tensor]) -> list[Tensor]:
        """The blocks of Σ u vᵀ that lie where J's do, for one or two u like the residuals and v (B, N)."""
        graph = torch.is_grad_enabled() and any(t.requires_grad for t in itertools.chain(vs, *us))
        if not graph and isinstance(kernels := backend.products(self.pattern, self.device), backend.Outer):
            out = [block.new_empty(block.shape) for block in self.blocks]
            kernels.outer([contiguous(u) for u in us], contiguous(vs), out, self.batch, torch.get_num_threads())
            return out
        terms = [[a[..., None] * b[:, :, None] for a, b in zip(u, self.pattern.gather(v))] for u, v in zip(us, vs)]
        return [functools.reduce(torch.add, parts) for parts in zip(*terms)]

    def apply(self, x: Tensor) -> Tensor:
        """JᵀJ x, (B, N)."""
        return self.rmatvec(self.matvec(x))

    def to_dense(self) -> Tensor:
        """J, (B, M, N), with rows group by group and then cost by cost."""
        parts = []
        for g, block in enumerate(self.blocks):
            touched, count = self.pattern.groups[g], len(self.pattern.block_sizes)
            if touched.shape[-1] == count and block.shape[1] and (touched == range(count)).all():
                parts.append(block)  # Its costs have all the unknowns, in order.
                continue
            columns = self.pattern.columns(g, self.device)[..., None, :].expand(block.shape)
            parts.append(block.new_zeros(*block.shape[:3], self.pattern.size).scatter_add(3, columns, block))
        return torch.cat([part.flatten(1, 2) for part in parts], 1)

    def squares(self) -> tuple[Tensor, ...]:
        """Each cost's share of JᵀJ: (B, K, d, d) for each group."""
        return tuple(block.mT @ block for block in self.blocks)

    def gram_scratch(self) -> int:
        rows = sum(block.shape[1] * block.shape[2] for block in self.blocks)
        return min(super().gram_scratch(), 2 * self.batch * rows * self.pattern.size)

    def gram(self) -> Tensor:
        """JᵀJ, (B, N, N)."""
        if self.gram_scratch() < super().gram_scratch():  # Many wide costs with few rows each.
            return _square(self.to_dense())
        return self._sum_squares(self.squares())


def _square(x: Tensor) -> Tensor:
    """xᵀx, by halves, so that what lies above the diagonal is not computed again below it."""
    if x.shape[-1] <= _WHOLE_SQUARE:
        return x.mT @ x
    left, right = x.chunk(2, dim=-1)
    across = left.mT @ right
    return torch.cat([torch.cat([_square(left), across], -1), torch.cat([across.mT, _square(right)], -1)], -2)


class BlockHessian(_BlockMatrix):
    """H, a sum of symmetric blocks: one (B, K, d, d) tensor for each group of the pattern."""

    def __init__(self, pattern: Pattern, blocks: Sequence[Tensor]) -> None:
        super().__init__(pattern, blocks)
        self.stored = tuple(x if x.shape[3] else x[:, :, :0] for x in self.stored)
        for g, block in enumerate(self.stored):
            if block.shape[2] != block.shape[3]:
                raise ValueError(f"group {g} needs square blocks, not {tuple(block.shape)}")

    def diagonal(self) -> Tensor:
        """The diagonal of H, (B, N)."""
        parts = []
        for g, block in enumerate(self.blocks):
            same = self._same_unknown(g)
            parts.append(block.diagonal(0, 2, 3) if same is None else torch.where(same, block, 0).sum(3))
        return self.pattern.scatter(parts)

    def apply(self, x: Tensor) -> Tensor:
        """H x, (B, N)."""
        self.check_vector("x", x)
        return self.pattern.scatter(BlockJacobian(self.pattern, self.stored).matvec(x))

    def squares(self) -> tuple[Tensor, ...]:
        """Each cost's share of H: the blocks themselves."""
        return self.blocks

    def gram(self) -> Tensor:
        """H, (B, N, N)."""
        return self._sum_squares(self.blocks)


Matrix = BlockJacobian | BlockHessian


def contiguous(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]
