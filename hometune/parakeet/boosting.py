"""Decode-time boosting with a prefix tree: the baseline for names that needs no training."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

WEIGHTS = (2.0, 4.0, 6.0, 8.0)  # logits. Development data selects one.
FIRST_TOKEN_RATIO = 0.5  # Many other words begin as a name does.


class Booster:
    """Follows each clip of a batch through the tree of the names' tokens."""

    def __init__(self, sequences: Iterable[Sequence[int]], weight: float) -> None:
        self.weight, self.children = weight, dict[tuple[int, ...], set[int]]()
        for sequence in sequences:
            for length, token in enumerate(sequence):
                self.children.setdefault(tuple(sequence[:length]), set()).add(token)
        self.prefixes: dict[int, tuple[int, ...]] = {}

    def choose_tokens(self, logits: Tensor, tokens: Tensor, blank: int) -> Tensor:
        """Choose again, with the bonus, wherever the unboosted `tokens` [batch] are no blank."""
        bonuses, chosen = torch.zeros(len(tokens), blank), tokens.tolist()
        bonuses[:, list(self.children[()])] = FIRST_TOKEN_RATIO * self.weight
        for row, prefix in self.prefixes.items():
            bonuses[row, list(self.children.get(prefix, ())) if prefix else []] = self.weight
        for row, token in enumerate((logits[:, :blank].cpu() + bonuses).argmax(1).tolist()):
            if chosen[row] != blank:
                prefix, chosen[row] = self.prefixes.get(row, ()), token
                self.prefixes[row] = (*prefix, token) if token in self.children.get(prefix, ()) else (token,)
        return tokens.new_tensor(chosen)
