"""Learns image features on which direct homography alignment works.

Two views of a textured plane are lit differently, so aligning their colours goes astray. A small convolutional network,
trained through the unrolled solver on the error in the corners, learns features that ignore the lighting.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

import solver as th

SIZE, FEATURES = 32, 3


def lattice(extent, count):
    """(count², 2) points (x, y), row by row. An image spans −1 to 1."""
    ticks = torch.linspace(-extent, extent, count)
    return torch.cartesian_prod(ticks, ticks).flip(1)


PIXELS, PROBES, CORNERS = lattice(1, SIZE), lattice(0.7, 10), lattice(0.7, 2)


def warp(h, points):
    """(P, 2) points under the homographies I + [h, 0], for h of shape (B, 8)."""
    matrix = F.pad(h, (0, 1)).view(-1, 3, 3) + torch.eye(3)
    moved = F.pad(points, (0, 1), value=1.0) @ matrix.mT
    return moved[..., :2] / moved[..., 2:]


def look_up(images, points):
    """(B, C, P) bilinear values at (B, P, 2) points. Older versions of `grid_sample` have no second derivative."""
    position = ((points[:, None] + 1) * (SIZE - 1) / 2).clamp(0, SIZE - 1)
    cell = position.detach().floor().clamp(max=SIZE - 2)
    across, down = (position - cell).unbind(-1)
    index = (cell[..., 1] * SIZE + cell[..., 0]).long().expand(-1, images.shape[1], -1)
    a, b, c, d = (images.flatten(2).gather(2, index + offset) for offset in (0, 1, SIZE, SIZE + 1))
    return a.lerp(b, across).lerp(c.lerp(d, across), down)


def smooth_noise(count, channels, cells):
    return F.interpolate(torch.randn(count, channels, cells, cells), SIZE, mode="bicubic", align_corners=True)


def pairs(count):
    """Two views, and the homography h for which first(x) and second(warp(h, x)) show the same spot."""
    texture, h = smooth_noise(count, 3, 8), 0.06 * torch.randn(count, 8)
    views = look_up(texture, warp(h, PIXELS)).view_as(texture), texture
    return *(view + smooth_noise(count, 1, 5) + 0.05 * torch.randn_like(view) for view in views), h


def feature_difference(optim_vars, aux_vars):
    (h,), (template, features) = optim_vars, aux_vars
    return (look_up(features.tensor, warp(h.tensor, PROBES)) - template.tensor).flatten(1)


class Aligner(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, FEATURES, 1))
        nn.init.zeros_(self.network[-1].weight)  # It corrects the colours, so that training starts from them.
        template = th.Variable(torch.zeros(1, FEATURES, len(PROBES)), name="template")
        features = th.Variable(torch.zeros(1, FEATURES, SIZE, SIZE), name="features")

        objective, h = th.Objective(), th.Vector(8, name="h")
        dim = FEATURES * len(PROBES)
        objective.add(th.AutoDiffCostFunction([h], feature_difference, dim, aux_vars=[template, features]))
        self.layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=5))

    def forward(self, first, second):
        first, second = first + self.network(first), second + self.network(second)
        template = look_up(first, PROBES.expand(len(first), -1, -1))
        values, _ = self.layer({"h": torch.zeros(len(first), 8), "template": template, "features": second})
        return values["h"]


def error(model, first, second, h):
    """The mean distance of the four corners from their true places, in pixels."""
    return (SIZE - 1) / 2 * (warp(model(first, second), CORNERS) - warp(h, CORNERS)).norm(dim=-1).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    model, held_out = Aligner(), pairs(64)
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    with torch.no_grad():
        before = error(model, *held_out).item()
    for _ in range(args.steps):
        adam.zero_grad()
        error(model, *pairs(8)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
    with torch.no_grad():
        after = error(model, *held_out).item()

    print(f"Held-out corner error: {before:.2f} pixels before training, {after:.2f} after.")
    return before, after


if __name__ == "__main__":
    main()
