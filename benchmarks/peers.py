"""What a careful user would write in plain torch."""

import torch


def bald(logits):
    """[T, B, C, *cells] logits to [B, *cells]."""
    log_p = logits.float().log_softmax(2)
    p = log_p.exp()
    return torch.special.entr(p.mean(0)).sum(1) + (p * log_p).sum(2).mean(0)


def sigmoid_bald(logits):
    """[T, B, C, *cells] logits of independent classes to [B, *cells]."""

    def compute_entropy(p):
        return torch.special.entr(p) + torch.special.entr(1 - p)

    p = logits.float().sigmoid()
    return (compute_entropy(p.mean(0)) - compute_entropy(p).mean(0)).sum(1)


def compile_frozen(function):
    """Compile `function` for inference, with its weights folded and packed as constants."""
    compiled_function = torch.compile(function, dynamic=False)

    def call_frozen(*args):
        with torch.no_grad(), torch._inductor.config.patch(freezing=True):
            return compiled_function(*args)

    return call_frozen


def compiled(function):
    """Compiled afresh for the shapes that it first sees."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)
