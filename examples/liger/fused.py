"""Liger-Kernel's fused Triton kernels, each beside its plain form and an example."""

import interpreter  # noqa: F401
import torch
import torch.nn.functional as F
from liger_kernel import ops


def drawn(*shape):
    return torch.randn(shape, requires_grad=True)


def add_norm(x, residual, weight):
    return ops.LigerFusedAddRMSNormFunction.apply(x, residual, weight, 1e-6)


def plain_add_norm(x, residual, weight):
    total = x + residual
    return total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6) * weight, total


def add_norm_example(rows=4, width=96):
    return drawn(rows, width), drawn(rows, width), torch.ones(width, requires_grad=True)


def rope(q, k, angles):
    angles = torch.cat([angles, angles], -1)
    return ops.LigerRopeFunction.apply(q, k, angles.cos(), angles.sin())


def plain_rope(q, k, angles):
    angles = torch.cat([angles, angles], -1)[:, None]
    turned = (torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) for x in (q, k))
    return [x * angles.cos() + y * angles.sin() for x, y in zip((q, k), turned, strict=True)]


def rope_example(heads=2, length=4, pairs=16):
    q, k = drawn(2, heads, length, 2 * pairs), drawn(2, 1, length, 2 * pairs)
    return q, k, torch.randn(1, length, pairs)


def linear_loss(x, weight, target):
    return ops.LigerFusedLinearCrossEntropyFunction.apply(x, weight, target)[0]


def plain_linear_loss(x, weight, target):
    return F.cross_entropy(x @ weight.T, target)


def linear_loss_example(rows=4, width=16, classes=96):
    return drawn(rows, width), drawn(classes, width), torch.randint(classes, (rows,))


def jsd(student, teacher):
    return ops.LigerJSDFunction.apply(student.log_softmax(-1), teacher.log_softmax(-1))


def plain_jsd(student, teacher):
    logs = student.log_softmax(-1), teacher.log_softmax(-1)
    middle = (logs[0].exp() / 2 + logs[1].exp() / 2).log()
    return sum(F.kl_div(middle, own, reduction="batchmean", log_target=True) for own in logs) / 2


def jsd_example(rows=4, classes=96):
    return drawn(rows, classes), torch.randn(rows, classes)


def group_norm(x, weight, bias):
    return ops.LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], 2, 1e-5)


def plain_group_norm(x, weight, bias):
    return F.group_norm(x, 2, weight, bias, 1e-5)


def group_norm_example(batch=2, length=32):
    return drawn(batch, 4, length), drawn(4), drawn(4)
