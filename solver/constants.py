"""Theseus's constants, for programs that use them. The package itself does not."""

import math

import torch

EPS = 1e-10
TEST_EPS = 5e-7
PI = math.pi
DeviceType = str | torch.device | None
