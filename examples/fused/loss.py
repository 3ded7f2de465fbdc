"""A fused loss with a fault, its cure, a plain reference and an example."""

import torch
import torch.nn.functional as F

BLOCK, CAP, IGNORED = 256, 30, -100


def example(rows=8, classes=1024):
    return torch.randn(rows, classes, requires_grad=True), torch.randint(classes, (rows,))


def plain(logits, target):
    """The cross-entropy of soft-capped logits."""
    return F.cross_entropy(CAP * torch.tanh(logits / CAP), target, reduction="none")


def loss_of(capped, target):
    wide = capped.float()
    chosen = wide.gather(1, target.clamp(min=0)[:, None])[:, 0]
    return torch.where(target == IGNORED, 0, wide.logsumexp(1) - chosen).to(capped.dtype)


def fused(logits, target):
    """In blocks, whose padding is capped along with the logits."""
    blocks = F.pad(logits, (0, -logits.shape[1] % BLOCK), value=-torch.inf)
    capped = CAP * torch.tanh(blocks / CAP)
    return loss_of(capped, target)


def mended(logits, target):
    capped = F.pad(CAP * torch.tanh(logits / CAP), (0, -logits.shape[1] % BLOCK), value=-torch.inf)
    return loss_of(capped, target)
