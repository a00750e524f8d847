"""ComplEx (Trouillon et al., 2016) with the N3 penalty (Lacroix et al., 2018), for any framework.

A vector holds real parts and then imaginary ones. `xp` is torch, NumPy or `keras.ops`.
"""

from collections import defaultdict
from typing import Any

import numpy as np

RANK = 128
PENALTY = 0.05
BATCH, NEGATIVES = 1024, 512


def query(xp: Any, head: Any, relation: Any) -> Any:
    """The vector whose dot product with a tail is the triple's score."""
    a, b, c, d = head[:, :RANK], head[:, RANK:], relation[:, :RANK], relation[:, RANK:]
    return xp.concatenate([a * c - b * d, a * d + b * c], 1)


def loss(xp: Any, head: Any, tail: Any, negatives: Any, relation: Any) -> Any:
    """Cross-entropy of the true tail against the head and against the batch's sampled entities."""
    queries = query(xp, head, relation)
    true, itself = xp.sum(queries * tail, 1), xp.sum(queries * head, 1)
    sampled = xp.logsumexp(xp.einsum("bd,nd->bn", queries, negatives), 1)
    contrast = xp.logaddexp(true, xp.logaddexp(itself, sampled)) - true
    cubes = sum(
        xp.sum((x[:, :RANK] ** 2 + x[:, RANK:] ** 2) ** 1.5, 1) for x in (head, relation, tail)
    )
    return xp.mean(contrast + PENALTY * cubes)


def filtered_mrr(splits: dict[str, np.ndarray], split: str, weights: list[np.ndarray]) -> float:
    """The true tail's mean reciprocal rank among all entities but the other true tails."""
    entities, relations = weights
    known = defaultdict(list)
    for head, relation, tail in np.concatenate(list(splits.values())).tolist():
        known[head, relation].append(tail)
    ranks = []
    for batch in np.array_split(splits[split], -(-len(splits[split]) // 512)):
        scores = query(np, entities[batch[:, 0]], relations[batch[:, 1]]) @ entities.T
        for (head, relation, tail), row in zip(batch.tolist(), scores, strict=True):
            true = row[tail]
            row[known[head, relation]] = -np.inf
            ranks.append(1 + np.count_nonzero(~(row < true)))  # ties and NaN count against it
    return float(np.mean(1 / np.array(ranks)))
