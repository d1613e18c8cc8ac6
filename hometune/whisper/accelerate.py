"""Drop-in patches for a stock `WhisperForConditionalGeneration`. Results equal the library's, up to rounding.

Stock cross-attention projects all 1,500 encoder frames to keys and values in every layer. A sentence has only a few
dozen queries, so it is cheaper to absorb the two weight matrices into the queries and the output:

    query . (W_k frame)  =  (W_k^T query) . frame        sum of p (W_v frame)  =  W_v (sum of p frame)
"""

import functools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import Seq2SeqLMOutput
from transformers.models.whisper import modeling_whisper

from hometune import common

IGNORED_LABEL = -100


def split_heads(states: Tensor, head_count: int) -> Tensor:
    """[batch, length, hidden_size] -> [batch, heads, length, head_size]"""
    return states.unflatten(-1, (head_count, -1)).transpose(1, 2)


def get_affine_parameters(layer: nn.Module, example: Tensor) -> tuple[Any, Any]:
    """Return the weight and bias of a Linear, or those equivalent to any adapter around one."""
    if type(layer).__module__ in ("torch.nn.modules.linear", "hometune.linear"):
        return layer.weight, layer.bias
    size = example.shape[-1]
    with torch.autocast(example.device.type, enabled=False):
        outputs = layer(torch.eye(size + 1, size, device=example.device, dtype=next(layer.parameters()).dtype))
    return (outputs[:-1] - outputs[-1]).T, outputs[-1]


class CrossAttention(modeling_whisper.WhisperAttention):
    """The decoder also accepts `encoder_attention_bias` [batch, 1, frames], which is added to the scores here."""

    def forward(self, hidden_states: Tensor, key_value_states: Any = None, **kwargs: Any) -> tuple[Tensor, Any]:
        bias = kwargs.pop("encoder_attention_bias", None)
        is_generating = kwargs.get("cache") is not None and not torch.is_grad_enabled()
        dropouts = [self.dropout, *(module.p for module in self.modules() if isinstance(module, nn.Dropout))]
        if bias is None and (
            is_generating or self.config._attn_implementation == "eager" or self.training and any(dropouts)
        ):
            return super().forward(hidden_states, key_value_states, **kwargs)
        frames, head_count, (batch_size, length, size) = key_value_states, self.num_heads, hidden_states.shape
        queries = split_heads(self.q_proj(hidden_states) * self.scaling, head_count)
        if length > 1.2 * self.head_dim:  # With this many queries, the usual order is cheaper.
            keys, values = split_heads(self.k_proj(frames), head_count), split_heads(self.v_proj(frames), head_count)
            mask = None if bias is None else bias[:, None].to(queries.dtype)
            context = F.scaled_dot_product_attention(queries, keys, values, mask, scale=1.0)
            return self.out_proj(context.transpose(1, 2).flatten(2)), None
        key_weight, _ = get_affine_parameters(self.k_proj, frames)  # A key bias would cancel in the softmax.
        value_weight, value_bias = get_affine_parameters(self.v_proj, frames)
        absorbed = torch.einsum("bhtd,hdw->bhtw", queries, key_weight.reshape(head_count, -1, size))
        scores = absorbed.reshape(batch_size, head_count * length, size) @ frames.mT
        weights = (scores if bias is None else scores + bias).softmax(-1)
        mean_frames = (weights @ frames).view(batch_size, head_count, length, size)
        context = torch.einsum("bhtw,hdw->bthd", mean_frames, value_weight.reshape(head_count, -1, size)).flatten(2)
        return self.out_proj(context + value_bias), None  # The weights sum to 1, so the bias passes unchanged.


class EncoderAttention(modeling_whisper.WhisperAttention):
    """On a CPU, fused attention gains nothing from bfloat16. Plain products, one head at a time, do."""

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, Any]:
        is_plain = kwargs.get("attention_mask") is None and self.config._attn_implementation != "eager"
        if not (is_plain and hidden_states.is_cpu and torch.is_autocast_enabled("cpu")) or torch.is_grad_enabled():
            return super().forward(hidden_states, **kwargs)
        projections = (self.q_proj, self.k_proj, self.v_proj)
        heads = (split_heads(layer(hidden_states), self.num_heads).flatten(0, 1) for layer in projections)
        contexts = [(self.scaling * q @ k.T).softmax(-1) @ v for q, k, v in zip(*heads, strict=True)]
        return self.out_proj(torch.stack(contexts).unflatten(0, (-1, self.num_heads)).transpose(1, 2).flatten(2)), None


@functools.wraps(modeling_whisper.WhisperForConditionalGeneration.forward)
def forward_with_sparse_logits(model: Any, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> Any:
    """In training, compute logits for labeled tokens only, and return the loss without them."""
    if labels is None or args or not torch.is_grad_enabled() or kwargs.get("return_dict") is False:
        return type(model).forward(model, *args, labels=labels, **kwargs)
    if kwargs.get("decoder_input_ids") is None and kwargs.get("decoder_inputs_embeds") is None:
        start_token, padding_token = model.config.decoder_start_token_id, model.config.pad_token_id
        kwargs["decoder_input_ids"] = modeling_whisper.shift_tokens_right(labels, padding_token, start_token)
    states, labels = model.model(**kwargs).last_hidden_state.flatten(0, 1), labels.flatten()
    if not labels.is_cuda:  # There, counting the labels would synchronize, which costs more than it saves.
        is_ignored = labels == IGNORED_LABEL
        indices = is_ignored.int().argsort(stable=True)[: common.round_up(int((~is_ignored).sum()), 32)]
        states, labels = states[indices], labels[indices]
    return Seq2SeqLMOutput(loss=F.cross_entropy(model.proj_out(states), labels))


def patch_model(model: Any) -> None:
    for layer in model.model.decoder.layers:
        layer.encoder_attn.__class__ = CrossAttention
    for layer in model.model.encoder.layers:
        layer.self_attn.__class__ = EncoderAttention
    model.forward = types.MethodType(forward_with_sparse_logits, model)
