"""Drop-in patches for a stock `ParakeetForTDT`. Results equal the library's in eval mode, up to rounding.

A Conformer block in train mode uses the stock path, with its dropout and BatchNorm updates. Fine-tune in eval mode.
"""

import contextlib
import functools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.parakeet import modeling_parakeet

from hometune import common
from hometune.linear import apply_linear
from hometune.parakeet.tdt_loss import compute_tdt_loss


class FramePacker:
    """Most of a block treats frames independently, so the unpadded frames of a batch are packed into one matrix."""

    def __init__(self, frame_mask: Tensor) -> None:
        self.frame_mask, self.is_enabled = frame_mask, not torch.compiler.is_exporting() and not frame_mask.is_cuda
        if self.is_enabled:
            is_padding = (~frame_mask).flatten().cpu()
            order = is_padding.int().argsort(stable=True)
            count = min(len(order), common.round_up(int((~is_padding).sum()), 16))
            self.packed_indices = order[:count].to(frame_mask.device)
            self.padded_indices = order.argsort().clamp(max=count - 1).to(frame_mask.device)

    def pack(self, padded: Tensor) -> Tensor:
        """[batch, frames, size] -> [unpadded frames rounded up to 16, size]"""
        return padded.flatten(0, 1).index_select(0, self.packed_indices) if self.is_enabled else padded

    def unpack(self, packed: Tensor) -> Tensor:
        """The inverse. The values on the padding are arbitrary."""
        if not self.is_enabled:
            return packed
        return packed.index_select(0, self.padded_indices).unflatten(0, self.frame_mask.shape)


def get_packer(attention_mask: Tensor | None, states: Tensor) -> FramePacker:
    """All blocks get the same mask [batch, 1, queries, frames], so the packer is stored on it."""
    if attention_mask is None:
        return FramePacker(torch.ones(states.shape[:2], dtype=torch.bool, device=states.device))
    if torch.compiler.is_exporting():
        return FramePacker(attention_mask[:, 0, 0])
    if "packer" not in vars(attention_mask):
        vars(attention_mask)["packer"] = FramePacker(attention_mask[:, 0, 0].clone())
    return vars(attention_mask)["packer"]


def apply_attention(module: Any, states: Tensor, positions: Tensor, packer: FramePacker) -> Tensor:
    """Relative-position attention on packed states. positions [2 * frames - 1, size] are projected once per batch."""
    frame_mask, frame_count, head_shape = packer.frame_mask, packer.frame_mask.shape[1], (-1, module.head_dim)
    queries, keys, values = (
        packer.unpack(projection(states)).unflatten(-1, head_shape).transpose(1, 2)
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    relative_keys = module.relative_k_proj(positions).unflatten(-1, head_shape).permute(1, 2, 0)
    by_distance = (queries + module.bias_v[:, None]) @ relative_keys
    # Relative shift, from one column per distance to one per key: row i moves left by frames - 1 - i.
    by_key = F.pad(by_distance, (0, 1)).flatten(2)[..., frame_count - 1 : -1].unflatten(-1, (frame_count, -1))
    scores = ((queries + module.bias_u[:, None]) @ keys.mT).float() + by_key[..., :frame_count]
    weights = (scores * module.scaling).masked_fill(~frame_mask[:, None, None], -1e9).softmax(-1)
    return module.o_proj(packer.pack((weights.to(values.dtype) @ values).transpose(1, 2).flatten(2)))


def apply_pointwise(convolution: Any, states: Tensor) -> Tensor:
    if type(convolution) is not nn.Conv1d:  # an adapter
        return convolution(states.flatten(0, -2)[..., None])[..., 0].unflatten(0, states.shape[:-1])
    return apply_linear(states, convolution.weight[..., 0], convolution.bias)


def apply_convolution(module: Any, states: Tensor, packer: FramePacker) -> Tensor:
    """The pointwise convolutions run as matrix products, and the depthwise one as a channels-last image of height 1."""
    depthwise, norm = module.depthwise_conv, module.norm
    gated = packer.unpack(F.glu(apply_pointwise(module.pointwise_conv1, states))) * packer.frame_mask[..., None]
    options = {"padding": (0, module.padding), "groups": depthwise.groups}
    convolved = F.conv2d(gated.mT[:, :, None], depthwise.weight[:, :, None], depthwise.bias, **options)
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    normalized = (packer.pack(convolved[:, :, 0].mT) - norm.running_mean) * scale + norm.bias
    return apply_pointwise(module.pointwise_conv2, module.activation(normalized).to(states.dtype))


class ConformerBlock(modeling_parakeet.ParakeetEncoderBlock):
    backward_drop_rate = 0.0

    def sample_gradient_mode(self) -> contextlib.AbstractContextManager:
        is_dropped = self.backward_drop_rate and torch.is_grad_enabled() and torch.rand(()) < self.backward_drop_rate
        return torch.no_grad() if is_dropped else contextlib.nullcontext()

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, position_embeddings: Any = None, **kwargs: Any
    ) -> Tensor:
        if self.training or kwargs.get("output_attentions"):
            return super().forward(hidden_states, attention_mask, position_embeddings, **kwargs)
        packer = get_packer(attention_mask, hidden_states)
        states, dtype = packer.pack(hidden_states), self.conv.depthwise_conv.weight.dtype  # One cast for all products.
        with self.sample_gradient_mode():
            update = self.feed_forward1(self.norm_feed_forward1(states).to(dtype))
        states = torch.add(states, update, alpha=0.5)
        with self.sample_gradient_mode():
            update = apply_attention(
                self.self_attn, self.norm_self_att(states).to(dtype), position_embeddings[0], packer
            )
        states = states + update
        with self.sample_gradient_mode():
            update = apply_convolution(self.conv, self.norm_conv(states), packer)
        states = states + update
        with self.sample_gradient_mode():
            update = self.feed_forward2(self.norm_feed_forward2(states).to(dtype))
        return packer.unpack(self.norm_out(torch.add(states, update, alpha=0.5)))


class Subsampling(modeling_parakeet.ParakeetEncoderSubsamplingConv2D):
    def forward(self, input_features: Tensor, attention_mask: Any = None) -> Tensor:
        """The first convolution's output is large. On a CPU, that of one clip fits the cache."""
        forward = super().forward
        if not input_features.is_cpu or attention_mask is None or torch.compiler.is_exporting():
            return forward(input_features, attention_mask)
        return torch.cat(list(map(forward, input_features.split(1), attention_mask.split(1))))


@functools.wraps(modeling_parakeet.ParakeetForTDT.forward)
def forward_with_fused_loss(model: Any, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> Any:
    """In training, return the loss without materializing the logits [batch, frames, tokens, vocabulary]."""
    is_supported = not args and not kwargs.get("sigma") and isinstance(model.joint.head, nn.Linear)
    if labels is None or not torch.is_grad_enabled() or not is_supported or model.config.hidden_act != "relu":
        return type(model).forward(model, *args, labels=labels, **kwargs)
    config, encoded = model.config, kwargs.get("encoder_outputs")
    if encoded is None:
        encoded = model.get_audio_features(kwargs["input_features"], kwargs.get("attention_mask"))
    with torch.autocast(labels.device.type, enabled=False):
        predictor_output = model.decoder(kwargs["decoder_input_ids"])
    label_counts = (labels != config.pad_token_id).sum(-1)
    frame_counts, token_counts = torch.stack([encoded.attention_mask.sum(-1), label_counts]).tolist()
    inputs = (encoded.pooler_output, predictor_output, model.joint.head, labels)
    losses = compute_tdt_loss(*inputs, frame_counts, token_counts, config.blank_token_id, config.durations)
    divisors = {
        "mean": label_counts * len(losses),
        "mean_volume": label_counts.sum(),
        "mean_batch": len(losses),
        "sum": 1,
    }
    reduction = kwargs.get("reduction", "mean")
    return modeling_parakeet.ParakeetRNNTOutput(
        loss=losses if reduction == "none" else (losses / divisors[reduction]).sum()
    )


def patch_model(model: Any, backward_drop_rate: float = 0.0) -> None:
    """`backward_drop_rate` is the fraction of residual branches that each backward pass omits at random.

    The output is unchanged, and the gradient still reaches the lowest layer through the residual connections.
    """
    for layer in model.encoder.layers:
        layer.__class__, layer.backward_drop_rate = ConformerBlock, backward_drop_rate
    subsampling = model.encoder.subsampling
    subsampling.__class__ = Subsampling
    for layer in subsampling.layers:
        if isinstance(layer, nn.ReLU):
            layer.inplace = True
    subsampling.to(memory_format=torch.channels_last)  # CPU convolutions are fastest in this layout.
    model.forward = types.MethodType(forward_with_fused_loss, model)
