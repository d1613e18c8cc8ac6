"""Batched greedy decoding of single windows, on an accelerated model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def decode_greedy(model: Any, encoder_output: dict[str, Tensor], prefix: Sequence[int]) -> list[list[int]]:
    """Return the tokens after `prefix` for each clip, as `generate` without timestamps does.

    A finished clip leaves the batch, so one long output does not delay the others.
    """
    config, device = model.generation_config, model.device
    inputs = {name: tensor.float() for name, tensor in encoder_output.items()}
    suppression = torch.zeros(2, model.config.vocab_size)  # for the first token, and for all others
    suppression[:, config.suppress_tokens or []] = -torch.inf
    suppression[0, config.begin_suppress_tokens or []] = -torch.inf
    suppression, active = suppression.to(device), list(range(len(inputs["encoder_hidden_states"])))
    tokens, outputs = torch.tensor([prefix] * len(active), device=device), [list[int]() for _ in active]
    cache: Any = None
    for step in range(model.config.max_target_positions - len(prefix)):
        result = model.model.decoder(input_ids=tokens, cache=cache, use_cache=True, **inputs)
        logits, cache = model.proj_out(result.last_hidden_state[:, -1]), result.cache
        tokens = (logits + suppression[min(step, 1)]).argmax(-1, keepdim=True)
        unfinished = {row: token for row, token in enumerate(tokens[:, 0].tolist()) if token != config.eos_token_id}
        for row, token in unfinished.items():
            outputs[active[row]].append(token)
        if not unfinished:
            break
        if len(rows := list(unfinished)) < len(active):
            active, tokens = [active[row] for row in rows], tokens[rows]
            inputs = {name: tensor[rows] for name, tensor in inputs.items()}
            cache.self_attention_cache.batch_select_indices(torch.tensor(rows, device=device))
    return outputs
