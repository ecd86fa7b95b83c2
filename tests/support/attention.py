"""Masked attention written out, with its reference in PyTorch."""

import numpy as np
import torch

import strida as sd

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def attention(q, k, v, mask):
    return sd.nn.softmax(sd.where(mask, q @ k.mT * 0.25, -np.inf)) @ v


def in_torch(q, k, v, mask):
    q, k, v = (torch.tensor(np.array(x, float)) for x in (q, k, v))
    scores = torch.where(torch.tensor(np.array(mask)), q @ k.mT * 0.25, -np.inf)
    return (scores.softmax(-1) @ v).float().numpy()


def random_mask(rng, queries, keys):
    """Causal and padded ones close whole blocks of keys."""
    ends = rng.choice([np.arange(queries)[:, None] + rng.randrange(keys), rng.randrange(keys)])
    scattered_mask = normal(*rng.choice([(keys,), (queries, keys)])) > -1
    scattered_mask[..., 0] = True
    return rng.choice([scattered_mask, np.arange(keys) <= ends])
