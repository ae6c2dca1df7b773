"""A differential fuzzer: random residuals, on both paths, against plain torch on the whole batch.

python -m tests.program.fuzz FIRST_SEED COUNT
"""

import math
import random
import re
import sys
import warnings

import torch
import torch.nn.functional as F

import solver as th


def split(text):
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case.strip()]


# Each has shape (B or 1, 3). The auxiliary variables are a, n (integer), m (boolean), z (complex) and s (shared). The
# captured tensors are c (learned), t (with a zero), other (of the other precision), stamps (int64) and gain (complex).
LEAVES = split("""
    x; x; x; x; a; a; s * x; c * x; t * x; x - c; n * x; m * x; x * (other != -999.9); x + other.to(x.dtype)
    torch.where(other > 0.1, x, a); x * (n > 1); x * (n == 2.0); torch.where(m, x, c); x * (stamps - 2**40)
    x * (stamps > 2**40); x + (n * n + 1) // 2; x * (a.float() * 0.1 == 0.05); x + n / 3; x * (a.double() > 0.1)
    x + (7 * other).div(0.1, rounding_mode="trunc").to(x) % 2; x + (3.5 * other).round(decimals=1).to(x).clamp(min=0)
    x * (n.int() * 2**30 < 0)
    (z * x).real; (gain * x - z).abs(); (z.conj() * gain).imag + x; (1j * x).exp().imag; (x / (2 + z * z.conj())).real
    (gain.conj().imag * x); (torch.complex(x, a) ** 2).imag; (3 + torch.polar(x.sigmoid(), a)).log().imag
    (4 + 1j * x).sqrt().imag; torch.view_as_real(z * x).sum(-1); (z[:, None] @ gain.diag())[:, 0].real * x
    (t * (x * x + 1)).sqrt(); (t / (c * c + 1)) ** (x.sigmoid() + 0.2); 1 / (1 + (x + 800 * m).exp())
    x.gather(1, n % 3)
    x[torch.arange(len(x)), n[:, 0] % 3, None] * c; x[torch.arange(len(x)), 1, None] + a; x + s[0]; x * s.sum()
""")
UNARY = split("""
    -U; U.sin(); U.cos(); U.tanh(); U.abs(); U.relu(); U.sigmoid(); U.square(); U ** 3; U.atan(); U.erf(); U * 0.1
    U + 0.5; 2 - U; U / 3; U.clamp(0, 1); U.clamp(min=0.5); U.clamp_max(0); U.tanh().exp(); (U * U + 1).log()
    (U * U + 0.25).sqrt(); (U.abs() + 1) ** 1.5; F.softplus(U); F.elu(U); F.leaky_relu(U); F.hardtanh(U); U.detach()
    U.flip(1); U.roll(1, 1); U.cumsum(1); U.softmax(1); U.sort(dim=1, stable=True).values; U[:, [2, 0, 0]]
    U - U.mean(1, True); U * U.amax(1, True); U + U.max(1, True).values; U * U.norm(dim=1, keepdim=True)
    U.reshape(-1).view(-1, 3); U.T.contiguous().T; torch.cat([U[:, 1:], U[:, :1]], 1); U @ c.outer(t); U.clone().mul_(2)
    U.masked_fill(U > 0.75, 1); U.float().to(x.dtype); U + torch.zeros(len(U), 3); U * U.new_ones(len(U), 1)
    torch.einsum("bi,j->bj", U, c); U.repeat_interleave(2, 0).view(-1, 2, 3).sum(1); U + t.repeat(len(U), 1)
    F.pad(U, (1, -1)); U.diag_embed().tril().sum(2); U + U.logsumexp(1, True); torch.stack([U, 2 * U]).sum(0)
""")
BINARY = split("""
    U + V; U - V; U * V; U / (V * V + 1); U.maximum(V); U.minimum(V); U.fmax(V); U.fmin(V); U.clamp(min=V)
    U.clamp(V, V.flip(1)); torch.where(U > V, U, V.sin()); torch.where(U == V, U, 2 * V)
    torch.linalg.cross(U, (c + t)[None])
    U.atan2(V * V + 1); U.hypot(V + 9); U.lerp(V, 0.25); U * (U * V).sum(1, True); U.logaddexp(V); U + V.sign()
    U + (U * U - V * V).detach().abs().sqrt().clamp(max=1).ceil(); torch.einsum("bi,bj->bi", U, V)
""")
# `table` and the two lists have a row for each batch element.
BATCHED = split("""
    U - table[: len(U)]; U * table; U + table[torch.arange(len(U))]; U / math.sqrt(len(U)); U * len(x)
    U - a / (1 + a.abs().max())
    torch.stack([U[i] * rows[i] for i in range(len(U))]); torch.stack([u * k for u, k in zip(U, numbers)]); U - a[0]
    U * torch.tensor(numbers[: len(U)], dtype=U.dtype)[:, None]; U + torch.arange(len(U))[:, None]; U - a.mean(0)
    U + a.cumsum(0); U * a.flip(0); U + a.roll(1, 0); U * a.softmax(0); U + a.T.reshape(-1, 3); U + a.tril()
    U - U.mean(0)
    U + (a @ a.T).sum(1, True); U + a.sort(0).values; U * float(a.detach().max()); U + torch.stack(rows[: len(U)])
    U + U.roll(1, 0); U * U.detach().sum(); U + (2 * U if len(U) > 1 else U); U + a[:, 0].sort().values[:, None]
    U + torch.einsum("bi,cj->bj", a, a); U + a.roll(1); U[torch.arange(len(U)), columns, None] + U; U + a[order]
    U + torch.from_numpy(table.numpy()[: len(U)]); U + torch.full((len(U), 1), len(U)); U + F.pad(a, (0, 0, 1, -1))
    U + a.scatter(1, torch.tensor([[0]]), 2.0); U + F.normalize(a, dim=0); U + a.repeat(2, 1).view(-1, 2, 3).sum(1)
""")
VARIABLES = "xanmzs"


class Case:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = draw.choice([torch.float64, torch.float64, torch.float32])
        self.batch, self.costs = draw.choice([1, 2, 3, 3, 4]), draw.choice([1, 1, 2])
        lines, batched = [draw.choice(LEAVES) for _ in range(2)], draw.random() < 0.4
        for _ in range(draw.randint(1, 5)):
            form = draw.choice(draw.choice([UNARY, BINARY, LEAVES, *[BATCHED] * batched]))
            lines.append(form.replace("U", f"v{len(lines) - 1}").replace("V", f"v{draw.randrange(len(lines))}"))
        last = f"v{len(lines) - 1} + v{len(lines) - 2} + x / 4"
        ending = draw.choice(["r", "r", "r", "r.repeat(1, 3)", "r * gain - z"])  # A wide one, and a complex one.
        self.source = "\n".join([*(f"v{i} = {line}" for i, line in enumerate(lines)), f"r = {last}", f"r = {ending}"])
        self.code, self.dim = compile(self.source, "<residual>", "exec"), 9 if "repeat" in ending else 3
        self.captured = {}

    def values(self, *shape, style):
        if style == "equal":
            return self.values(1, *shape[1:], style="ties").expand(shape).clone()
        values = torch.randn(shape, generator=self.generator, dtype=self.dtype)
        return {"zeros": 0 * values.abs(), "ties": (2 * values).round() / 2 + 0, "any": values}[style]

    def draw(self, styles):
        """New values for all that the residual reads. Returns each cost's variables."""

        def values(*shape):
            return self.values(*shape, style=self.random.choice(styles))

        batch, other = self.batch, torch.float32 if self.dtype is torch.float64 else torch.float64
        self.captured |= {
            "c": values(3).requires_grad_(),
            "t": torch.tensor([0, 0.5, 2], dtype=self.dtype),
            "other": torch.tensor([0.1, -999.9, 0.1 + 1e-12], dtype=other),
            "stamps": 2**40 + torch.arange(3),
            "gain": torch.complex(values(3), values(3)),
            "table": values(batch, 3),
            "rows": list(values(batch, 3)),
            "numbers": values(batch).tolist(),
            "columns": torch.arange(batch) % 3,
            "order": torch.arange(batch).flip(0),
        }
        return [
            {
                "x": values(batch, 3).requires_grad_(),
                "a": values(batch, 3).requires_grad_(),
                "n": (2 * values(batch, 3)).long().abs(),
                "m": values(batch, 3) > 0,
                "z": torch.complex(values(batch, 3), values(batch, 3)),
                "s": values(1, 3),
            }
            for _ in range(self.costs)
        ]

    def residual(self, *tensors):
        names = {"torch": torch, "F": F, "math": math, **self.captured, **dict(zip(VARIABLES, tensors))}
        exec(self.code, names)
        return names["r"]

    def objective(self, native, inputs):
        def err_fn(optim_vars, aux_vars):
            return self.residual(*(v.tensor for v in (*optim_vars, *aux_vars)))

        objective = th.Objective(dtype=self.dtype, native=native)
        for k, own in enumerate(inputs):
            data = [th.Variable(own[name], f"{name}{k}") for name in VARIABLES[1:]]
            unknown = th.Vector(tensor=own["x"], name=f"x{k}")
            objective.add(th.AutoDiffCostFunction([unknown], err_fn, self.dim, aux_vars=data, name=f"cost{k}"))
        return objective

    def expected(self, inputs):
        """The error, the Jacobian of each element in its own unknowns, and whether it has any in another's."""
        errors = [self.residual(*own.values()) for own in inputs]
        parts = [torch.view_as_real(e).flatten(1) if e.is_complex() else e for e in errors]
        error, unknowns = torch.cat(parts, 1).to(self.dtype), [own["x"] for own in inputs]
        rows = [torch.cat(gradients(entry, unknowns), 1) for entry in error.flatten()]
        full = torch.stack(rows).unflatten(0, error.shape)
        own = torch.eye(self.batch, dtype=torch.bool)[:, None, :, None]
        return error, full.diagonal(0, 0, 2).permute(2, 0, 1), bool(full.masked_fill(own, 0).nan_to_num(0).any())


def gradients(y, leaves):
    if not y.requires_grad:
        return [torch.zeros_like(x) for x in leaves]
    return torch.autograd.grad(y, leaves, create_graph=True, materialize_grads=True)


def agree(what, found, expected, tolerance):
    """Where torch's value is not finite, the library may do better."""
    finite = expected.isfinite()
    scale = 1 + float(expected.detach()[finite].abs().max()) if finite.any() else 1
    close = (found - expected).abs() <= tolerance * scale
    assert close[finite].all(), f"{what}:\n{found.detach()}\nbut torch gives\n{expected.detach()}"


def quantities(error, jacobian, leaves):
    """The values, and the gradients of a fixed mixture of each. The second needs second derivatives."""
    mixed = [(y * torch.arange(1, y.numel() + 1).view(y.shape).cos()).sum() for y in (error, jacobian)]
    slopes = [torch.cat([g.flatten() for g in gradients(y, leaves)]) for y in mixed]
    return dict(zip(["error", "Jacobian", "error's gradient", "Jacobian's gradient"], [error, jacobian, *slopes]))


def check(seed):
    """Raises AssertionError, with the residual's source, if a path differs from torch and does not say so."""
    case, objectives = Case(seed), {}
    tolerance = (
        1e-9 if case.dtype is torch.float64 and ".float()" not in case.source and "n / 3" not in case.source else 2e-4
    )
    # The first values agree across the batch. What is learned from them must not mislead the second call.
    for styles in (["zeros", "equal"], ["zeros", "equal", "ties", "ties", "any", "any"]):
        inputs = case.draw(styles)
        leaves = [case.captured["c"], *(own[name] for own in inputs for name in "xa")]
        error, jacobian, coupled = case.expected(inputs)
        expected, results = quantities(error, jacobian, leaves), []
        for native in (True, False):
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    objective = objectives.setdefault(native, case.objective(native, inputs))
                    objective.update({f"{name}{k}": x for k, own in enumerate(inputs) for name, x in own.items()})
                    found = quantities(objective.error(), th.DenseLinearization(objective).A, leaves)
                warned = any("'cost" in str(w.message) and "batch" in str(w.message) for w in caught)
                may_couple = re.search(r"v\d+\.(mean\(0\)|roll\(1, 0\))", case.source)  # Even if the link is zero here.
                assert coupled <= warned <= bool(may_couple), f"warned: {warned}, but coupled: {coupled}"
                for name in ["error"] if warned else expected:
                    agree(name, found[name], expected[name], tolerance)
                results.append(found["Jacobian"])
                if not warned:
                    agree("the eager Jacobian, against the native", results[-1], results[0], tolerance)
            except Exception as failure:
                setting = f"seed {seed}, {case.dtype}, batch {case.batch}, native={native}, values {styles}"
                raise AssertionError(f"{setting}\n{case.source}\n{failure!s:.1500}") from failure


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failures = 0
    for seed in range(first, first + count):
        try:
            check(seed)
        except AssertionError as failure:
            failures += 1
            print(failure, end="\n\n", flush=True)
    print(f"{failures} of {count} residuals failed")
    sys.exit(bool(failures))
