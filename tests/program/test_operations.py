"""Every supported operation equals torch in value, first and second derivative."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from solver import lie
from tests.program.compare import assert_matches_torch, needs_extension, random, run_once, trace_of

pytestmark = needs_extension


def cases(text):
    """Expressions in a 3 x 3 matrix x, its rows a, b, c, a positive p, a u in (-1, 1), a positive definite s,
    and complex z and w."""
    return pytest.mark.parametrize(
        "expression", [case.strip() for line in text.splitlines() for case in line.split(";") if case.strip()]
    )


def function_of(expression):
    derived = {"a": "x[0]", "b": "x[1]", "c": "x[2]", "p": "x * x + 0.5", "u": "x / 4", "s": "x @ x.T + torch.eye(3)"}
    derived |= {"z": "torch.complex(x[0], x[1])", "w": "x[2] + 1j * x[0]"}
    code = compile(expression, "<case>", "eval")

    def function(x):
        names = {"x": x, "torch": torch, "F": F, "math": math, "linalg": torch.linalg, "tensor": torch.tensor}
        return eval(code, names | {name: eval(derived[name], names) for name in code.co_names if name in derived})

    return function


@cases("""
    a + b; a - 2; 2 - a; torch.add(a, b, alpha=3); torch.sub(a, b, alpha=3); a * x; a / b; 3 / a; a / 3; -x; a - a
    x ** 2; x ** 3; x ** -2; x ** 0; p ** 0.5; p ** -0.5; p ** 1.7; p ** x; 2 ** x; x.square(); x.reciprocal()
    p.sqrt(); p.rsqrt(); x.exp(); x.exp2(); x.expm1(); p.log(); p.log2(); p.log10(); p.log1p(); x.abs(); x.sign()
    x.sin(); x.cos(); x.tan(); u.asin(); u.acos(); x.atan(); a.atan2(b); x.sinh(); x.cosh(); x.tanh(); x.asinh()
    (p + 1).acosh(); u.atanh(); x.erf(); x.erfc(); x.sinc(); a.hypot(b); a.copysign(b); x.deg2rad(); x.rad2deg()
    x.floor(); x.ceil(); x.trunc(); x.round(); x.round(decimals=1); x.frac(); a % b; a % 0.3; 2 % a.detach(); a.fmod(b)
    (a // b).detach(); x.div(0.3, rounding_mode="floor"); a.div(b, rounding_mode="trunc"); a.addcmul(b, c, value=2)
    a.addcdiv(b, c); a.lerp(b, c)
    a.lerp(b, 0.7); a.logaddexp(b); a.xlogy(p); torch.special.xlog1py(a, p); (p / 9).logit(); (p / 2).logit(0.3)
    a.maximum(b); a.minimum(b); a.fmax(b); a.fmin(b); x.clamp(-0.5, 0.5); x.clamp(min=0); x.clamp(a, b)
    x.clamp_min(0.1); x.clamp_max(0.1); torch.where(a > b, a * b, c); torch.where(x > 0, 1.0, x); x.nan_to_num()
    x.masked_fill(x < 0, 2); x.masked_fill(a < 0, b[0]); x * ((a <= b) & (a != c) | ~(b >= c) ^ (a == b))
    x * x.isfinite(); x * x.isnan(); x * x.signbit(); x * ((a > 0) + (b > 0)); x * torch.isclose(a, b, atol=1.0)
    x.relu(); x.sigmoid(); F.leaky_relu(x); F.elu(x, 0.5); F.selu(x); F.celu(x, 2); F.gelu(x); F.silu(x); F.mish(x)
    F.gelu(x, approximate="tanh"); F.softplus(x, 2, 1); F.softsign(x); F.logsigmoid(x); F.hardtanh(x); F.relu6(x)
    F.hardswish(3 * x); F.hardshrink(x); F.softshrink(x); F.tanhshrink(x); F.threshold(x, 0.1, 3); F.prelu(x, a)
    F.mse_loss(a, b); F.huber_loss(a, b, reduction="none"); F.smooth_l1_loss(a, b, reduction="sum", beta=2)
    F.l1_loss(a, b); x.long() * x; (3 * x).int() // 2 * x; x.bool() * x; (x > 0).double() * x; x.to(x.dtype, copy=True)
""")
def test_elementwise(expression):
    assert_matches_torch(function_of(expression), random(3, 3))


@cases("""
    x.sum(); x.sum(0); x.sum((0, 1), keepdim=True); x.sum().sum(0); x.mean(-1); x.mean(); x.prod(); x.prod(1)
    x.nansum()
    x.cumsum(0); x.cumprod(1); x.max(); x.min(); x.max(0).values; x.min(1, True).values; x.amax(1); x.amin((0, 1))
    x.argmax(); x.argmin(1); x.max(1).indices; x.norm(); x.norm(dim=1); x.norm(p=1); x.norm(p=3, dim=0)
    linalg.norm(a, math.inf); linalg.norm(a, -math.inf); linalg.norm(a, 0); linalg.norm(a, 0.5); linalg.norm(a, -1)
    linalg.matrix_norm(x); F.normalize(x); F.cosine_similarity(a, b, 0); torch.dist(a, b); F.pairwise_distance(a, b)
    x.softmax(0); x.log_softmax(1); x.logsumexp(1); x.var(); x.std(0); x.var(1, unbiased=False); (x > 0).sum(1)
    (x > 0).any(0); (x > -1).all(); x.count_nonzero(); F.layer_norm(x, [3], a, b); x[:0].sum(0) + a; x.diff()
    x @ x; x @ a; a @ x; a @ b; x[None] @ torch.stack([x, s]); F.linear(x, s, a); x.addmm(x, s, beta=2, alpha=3)
    a.addmv(x, b); x.addr(a, b); x[None].baddbmm(x[None], s[None]); a.outer(b); linalg.cross(a, b); x.trace()
    torch.cross(x, s, dim=0); linalg.cross(a[None], x); torch.einsum("ij,kj,k->i", x, s, a); torch.kron(a, b)
    torch.einsum("ii", x); linalg.matrix_power(x, 3); linalg.vecdot(a, x); torch.tensordot(x, s); torch.trapezoid(x)
    x.det(); x[:2, :2].det(); s.logdet(); linalg.slogdet(x).sign; x.inverse(); linalg.solve(x, a); linalg.solve(x, s)
    linalg.solve(x, s, left=False); linalg.solve(torch.stack([x, s]), x[:2]); linalg.inv(torch.stack([x, s]))
    linalg.cholesky(s); linalg.cholesky(s, upper=True); linalg.solve_triangular(x, s, upper=True)
    linalg.solve_triangular(x, s, upper=False, left=False)
    linalg.solve_triangular(x, s, upper=False, unitriangular=True)
    x.sort(0).values; x.sort(descending=True).indices; x.topk(2).values; a.median(); x.median(1).values
    torch.cholesky_solve(x, linalg.cholesky(s))
""")
def test_reductions_and_linear_algebra(expression):
    assert_matches_torch(function_of(expression), random(3, 3), tolerance=1e-9)


@cases("""
    x.T.reshape(-1); x.T.contiguous().view(-1); x[::2, 1:]; x[None].expand(2, 3, 3); x.diagonal(1); x.unbind(1)[2]
    x.split(2)[1]; x.chunk(3, 1)[0]; x.flatten().unfold(0, 3, 2); x.as_strided((2, 2), (1, 3), 1); x.mT.movedim(0, 1)
    torch.cat([x, a[None]]); torch.stack([a, c], 1); torch.cat([a, torch.ones(2), torch.arange(2)]); x.repeat(2, 1)
    x.flip(0); x.roll(1, 1); x.rot90(); x.tril(); x.triu(1); a.diag_embed(); a.diag(); torch.block_diag(x, a)
    F.pad(x, (1, 2), value=1.5); F.pad(x, (1, 0)); F.pad(x, (1, 1), "reflect"); F.pad(x, (1, 1), "replicate")
    F.pad(x, (1, 1), "circular"); x[[2, 0, 2]]; x[:, [0, -1]]; x[tensor([True, False, True])]; x.take(tensor([8, 1]))
    x.index_select(1, tensor([1, 1])); x.gather(1, tensor([[2], [0]])); F.embedding(tensor([1, 0]), x)
    x.index_put((tensor([0, 2]),), a); x.index_put((tensor([0, 0]),), x[1:] ** 2, accumulate=True)
    x.index_add(0, tensor([1, 1, 0]), s, alpha=2); x.scatter(1, tensor([[2], [0]]), s[:2, :1])
    x.scatter(1, tensor([[2]]), 4.0)
    x.scatter_add(1, tensor([[2, 2], [0, 1]]), s[:2, :2]); x.index_fill(0, tensor([1]), 2)
    x.index_copy(0, tensor([1]), s[:1])
    x.repeat_interleave(2, 0); x.repeat_interleave(tensor([1, 0, 2]), 0); torch.meshgrid(a, b, indexing="ij")[0]
    x + torch.zeros_like(x) + torch.ones_like(x) + x.new_full((3,), 2.5); x * torch.linspace(0, 1, 3).lgamma().tanh()
    x * x.new_tensor([1, 2, 3]); x @ torch.eye(3, dtype=x.dtype); torch.vmap(torch.dot)(x, s)
    x.select_scatter(a * b, 0, 1)
    x * x.detach(); x * x.data.T; (x * x.detach().sin()).exp(); x + (x.round() - x).detach()
""")
def test_data_movement(expression):
    assert_matches_torch(function_of(expression), random(3, 3))


@cases("""
    a.norm(); a.norm(p=3); a.norm(p=1); x.abs(); x.relu(); F.leaky_relu(x); F.elu(x, 0.5); F.hardtanh(x); x.clamp(0, 1)
    x.clamp_min(0); x.clamp_max(1); x.clamp(b, b + 1); x.clamp(min=b); x.clamp(max=b); x.clamp(b, c); a.maximum(b)
    a.minimum(b); a.fmax(b); x.max(); x.amin(1); x.max(1).values; x.argmin(1); linalg.norm(c, math.inf); x.sinc()
    x ** 0; x ** 1; x ** 2; x.abs() ** 1.5; a ** c; a ** b; 0 ** c; x.prod(1); x.cumprod(1); x.sigmoid(); a.std()
    F.logsigmoid(x); a.logaddexp(b); F.softshrink(x, 1); F.hardshrink(x, 1); F.huber_loss(b, c); F.normalize(x)
    (x - 0.5).relu().sqrt(); (x - 0.5).clamp(min=0).sqrt().sum(); torch.where(x > 0, x, 1).log(); a.atan2(b); a.xlogy(c)
    (1000 * x - 900).sigmoid(); F.softplus(1000 * x); (1000 * x).logsumexp(1); torch.cdist(x, x)
    x.sort(stable=True).values; x.clamp(b, b); x.clamp(c, b); x.clamp(1, 1); x.clamp_max(b)
    a.fmin(b); (x / 4).logit(0.25)
    F.hardsigmoid(6 * x - 3); F.hardswish(6 * x - 3); x.median(); x.median(0).values; x.copysign(c); x.remainder(1)
""")
def test_kinks(expression):
    x = torch.tensor([[0.0, 0, 0], [0, 1, -1], [1, 1, 2]], dtype=torch.float64)
    assert_matches_torch(function_of(expression), x, order=1)


@cases("""
    x.relu(); x.clamp(0, 1); x.clamp(min=a); x.maximum(x.T); x.fmin(x.T); x.amax(1); x.max(1).values; x.argmax(1)
    x.sign()
    x.sigmoid(); x.nan_to_num(); x.isinf(); x.isfinite(); x.norm(dim=1); x.logsumexp(1); x.softmax(1); F.softplus(x)
    x.logaddexp(x.T); F.hardtanh(x); F.elu(x); x.nansum(1); x.median(1).values; x % 2; x.trunc(); x.sort().values
    F.logsigmoid(x); x // 2
""")
def test_infinities_and_nan(expression):
    x = torch.tensor([[math.nan, 1, 2], [math.inf, -3, math.inf], [-math.inf, -math.inf, 0]], dtype=torch.float64)
    assert_matches_torch(function_of(expression), x, order=0)


@cases("""
    z + w; z - 2j; 1j - z; z * w; z * a; z / w; z / a; 2 / z; -z; z.conj() * w; z.conj_physical(); z.exp()
    z.log(); z.log10()
    z.sqrt(); z ** 2; z ** -3; z ** 0.7; z ** w; 2 ** z; z.sin(); z.cos(); z.tan(); z.sinh(); z.cosh()
    z.tanh(); z.sgn()
    z.abs() + 0j; z.angle() * w; z.real * w.conj().imag * 1j; torch.polar(p[0], b); z.sum() * w.mean(); z.cumsum(0)
    z.norm() * w; z @ w; z.vdot(w); z.outer(w).mH @ z; (1j * x) @ z.outer(w); torch.where(a > 0, z, w)
    z * (z == w.conj())
    z.masked_fill(a > 0, 2j); torch.cat([z, a, tensor([1j])]).flip(0); F.pad(z, (1, 0)); z.clone().mul_(w)
    z * w.detach()
    torch.view_as_complex(x[:, :2].contiguous()); a.to(z.dtype) * (1 + 2j); (1e200 * z) / (1e200 * w)
""")
def test_complex(expression):
    function = function_of(f"torch.view_as_real(({expression}).resolve_conj())")
    assert_matches_torch(function, random(3, 3), order=0 if "1e200" in expression else 2)


def test_a_cast_to_single_precision_rounds():
    x = random(5)
    trace = trace_of(lambda x: (x.float() * x.float()).double() - x * x, x)
    (difference,) = run_once(trace.compile(trace.outputs), x)
    assert difference.abs().min() > 0
    torch.testing.assert_close(difference, (x.float() * x.float()).double() - x * x, rtol=0, atol=1e-15)


def test_a_determinant_has_its_gradient_at_a_singular_matrix():
    x = torch.tensor([[1.0, 2], [2, 4]], dtype=torch.float64)
    trace = trace_of(torch.det, x)
    (gradient,) = run_once(trace.compile([trace.jacobian(trace.outputs[0], trace.inputs[0])]), x)
    assert gradient.tolist() == [[4, -2, -2, 1]]


def test_solving_pivots():
    assert_matches_torch(torch.inverse, torch.tensor([[0.0, 1, 2], [1e-20, 0, 3], [4, 5, 0]], dtype=torch.float64))


STEPS = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    lambda a, b: -a,
    lambda a, b: 2 * a - 0.3 * b,
    lambda a, b: a / (1 + b * b),
    lambda a, b: a.sin() * b.flip(0),
    lambda a, b: a.tanh().exp(),
    lambda a, b: a.detach() * b,
    lambda a, b: torch.where(a > 0.123, -b, a),
    lambda a, b: torch.where(a > 0.123, 0, b),
    lambda a, b: torch.linalg.cross(a, b + 1),
    lambda a, b: a.sum() - b,
    lambda a, b: torch.cat([a[1:], torch.zeros(1)]),
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=14))
def test_random_expressions(steps):
    def function(x):
        values = list(x)
        for step, i, j in steps:
            values.append(step(values[-1 - i % min(len(values), 3)], values[j % len(values)]))
        return torch.cat(values[-2:])

    assert_matches_torch(function, random(2, 3), tolerance=1e-8)


@pytest.mark.parametrize("group", [lie.so2, lie.se2, lie.so3, lie.se3, lie.sim3], ids=lambda group: group.__name__)
@pytest.mark.parametrize("scale", [0, 1e-9, 1])
def test_lie_groups(group, scale):
    def function(x):
        a, b = group.exp(x), group.exp(x.flip(0) / 2)
        parts = [group.log(group.between(a, b)), group.act(group.inverse(a), x[:1].expand(group.DIM))]
        return torch.cat(parts)

    assert_matches_torch(function, scale * random(group.DOF), tolerance=1e-9)


@pytest.mark.parametrize("group", [lie.so2, lie.se2, lie.so3, lie.se3, lie.sim3], ids=lambda group: group.__name__)
@pytest.mark.parametrize(
    "name", ["adjoint", "normalize", "to_matrix", "right_jacobian", "right_jacobian_inverse", "hat"]
)
def test_lie_helpers(group, name):
    prepare = group.exp if name in ("adjoint", "normalize", "to_matrix") else torch.clone
    assert_matches_torch(lambda x: getattr(group, name)(prepare(x)), random(group.DOF), order=0)
