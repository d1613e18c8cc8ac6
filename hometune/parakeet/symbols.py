"""Give characters that Parakeet's vocabulary lacks, such as + and ₽, the ids of its unused <|spltokenN|> tokens."""

import copy
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
import torch

from hometune.common import InputError

UNUSED_TOKEN = re.compile(r"<\|spltoken\d+\|>")


def is_symbol(character: str) -> bool:
    """Letters of another script are no symbols: a few tokens cannot teach the model a language."""
    return unicodedata.category(character)[0] in "PS" and character not in "▁\ufffd"


def assign_token_ids(processor: Any, symbols: Sequence[str]) -> tuple[Any, dict[str, int]]:
    """Return a copy of `processor` in which each symbol is an ordinary token, and the id of each symbol."""
    state = json.loads(processor.tokenizer.backend_tokenizer.to_str())
    vocabulary = state["model"]["vocab"]
    unused = sorted(filter(UNUSED_TOKEN.fullmatch, vocabulary), key=vocabulary.get)
    if len(symbols) > len(unused):
        raise InputError(
            f"The texts have {len(symbols)} symbols that the model lacks: {' '.join(symbols)}. "
            f"Its vocabulary has room for {len(unused)}."
        )
    token_ids = {symbol: vocabulary.pop(token) for symbol, token in zip(symbols, unused, strict=False)}
    vocabulary |= token_ids
    state["added_tokens"] = [token for token in state["added_tokens"] if token["id"] not in token_ids.values()]
    processor, backend = copy.copy(processor), tokenizers.Tokenizer.from_str(json.dumps(state))
    processor.tokenizer = type(processor.tokenizer)(tokenizer_object=backend, **processor.tokenizer.special_tokens_map)
    return processor, token_ids


@torch.no_grad()
def initialize_symbols(model: Any, token_ids: Mapping[str, int]) -> None:
    """Pretraining pushed the logits of unused tokens far down. Make each an average token with its own direction."""
    head, embedding, generator = model.joint.head, model.decoder.embedding, torch.Generator().manual_seed(0)
    ordinary = slice(model.config.blank_token_id // 8, model.config.blank_token_id)  # The special tokens come first.
    for weight in (head.weight, embedding.weight) if token_ids else ():
        std, mean = torch.std_mean(weight[ordinary], 0)
        noise = torch.randn(len(token_ids), weight.shape[1], generator=generator).to(weight.device)
        weight[list(token_ids.values())] = mean + std * noise
    head.bias[list(token_ids.values())] = head.bias[ordinary].mean()
