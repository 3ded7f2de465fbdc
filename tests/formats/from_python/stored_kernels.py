"""The kernels of the baseline and recordings beside this file, which release 0.2.0 wrote.

Each was passed from Python, so those files have their bare names.
"""

import numpy as np
import torch


def elu(x):
    return np.where(x > 0, x, np.expm1(x) / 2)


def example():
    return (torch.linspace(-2, 2, 8).reshape(2, 4),)


def plain(x):
    return 2 * x


def scaled(x):
    return 2.02 * x


class Plain(torch.nn.Module):
    def forward(self, x):
        return plain(x)


class Scaled(torch.nn.Module):
    def forward(self, x):
        return scaled(x)
