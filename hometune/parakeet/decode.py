"""Batched greedy decoding for a token-and-duration transducer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hometune.parakeet.boosting import Booster


class Emission(NamedTuple):
    token: int
    frame: int
    duration: int  # frames


@torch.no_grad()
def decode_greedy(
    model: Any, encoder_output: Tensor, frame_counts: Sequence[int], booster: Booster | None = None
) -> list[list[Emission]]:
    """Return each clip's tokens, as `generate` does, from the projected encoder output [batch, frames, joint_size]."""
    config, predictor, device = model.config, model.decoder, encoder_output.device
    rows, ends = torch.arange(len(encoder_output), device=device), torch.tensor(frame_counts, device=device)
    frames, durations, blank = (
        torch.zeros_like(rows),
        torch.tensor(config.durations, device=device),
        config.blank_token_id,
    )
    output, state = predictor.lstm(predictor.embedding(torch.full_like(rows, blank)[:, None]))
    steps = []
    for _ in range(config.max_symbols_per_step * max(frame_counts)):
        frame_output = encoder_output[rows, frames.clamp(max=encoder_output.shape[1] - 1)]
        logits = model.joint.head((frame_output + predictor.decoder_projector(output[:, 0])).relu())
        tokens = torch.where(frames < ends, logits[:, : config.vocab_size].argmax(-1), blank)
        tokens = booster.choose_tokens(logits, tokens, blank) if booster else tokens
        is_blank = tokens == blank
        advance = torch.maximum(durations[logits[:, config.vocab_size :].argmax(-1)], is_blank.long())
        steps.append(torch.stack([tokens, frames, advance], 1))
        frames = frames + advance
        is_finished, is_all_blank = torch.stack([(frames >= ends).all(), is_blank.all()]).tolist()
        if is_finished:
            break
        if not is_all_blank:
            new_output, new_state = predictor.lstm(predictor.embedding(tokens[:, None]), state)
            output = torch.where(is_blank[:, None, None], output, new_output)
            state = tuple(torch.where(is_blank[:, None], old, new) for old, new in zip(state, new_state, strict=True))
    return [[Emission(*step) for step in row if step[0] != blank] for row in torch.stack(steps, 1).tolist()]
