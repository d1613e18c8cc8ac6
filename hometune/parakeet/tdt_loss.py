"""The token-and-duration transducer (TDT) loss, fused with its joint network, in plain PyTorch.

A clip of T frames and U tokens is a lattice of T x (U + 1) cells. From each cell, an arc emits the next token or a
blank, and advances by one of the durations. The loss is the negative log-likelihood of all paths through the lattice.
It equals the `tdt_loss` of transformers, but:

- no padded cell is computed;
- the logits, 8,198 per cell, exist for one chunk of cells at a time;
- nearly all posterior mass lies in a thin band of the lattice, and the backward pass visits only that band;
- the device sees chunks of one shape only, since MPS compiles a graph per shape. The rest runs on the CPU.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LOG_ZERO = -1e30  # Unlike -inf, it never turns into NaN.
MIN_POSTERIOR = 1e-6  # The backward pass skips cells with a lower occupancy.


def split_into_chunks(values: Tensor, device: torch.device) -> list[Tensor]:
    """Return zero-padded chunks of one shape on `device`: small for a CPU's cache, large for a GPU."""
    size = 256 if device.type == "cpu" else 4096
    return [
        chunk.to(device) for chunk in F.pad(values, (0, 0) * (values.ndim - 1) + (0, -len(values) % size)).split(size)
    ]


def list_cells(sizes: Sequence[tuple[int, int]]) -> Tensor:
    """Return the clip, frame and position of every cell, [cells, 3]."""
    grids = [(torch.tensor([i]), torch.arange(t), torch.arange(u + 1)) for i, (t, u) in enumerate(sizes)]
    return torch.cat([torch.cartesian_prod(*grid) for grid in grids])


def run_forward_backward(log_probs: Tensor, offsets: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Return log alpha for each cell, and for each arc its log-probability plus log beta of its destination.

    Cells are indexed by anti-diagonal (frame + position). No arc stays on its diagonal, so each is computed at once.

    log_probs  [diagonals, batch, U + 1, arcs]
    offsets    [2, arcs]    the diagonals and the positions by which each arc advances
    ends       [2, batch]   the diagonal and the position of each clip's final state
    """
    diagonal_count, batch_size, width, arc_count = log_probs.shape
    max_offset, device = int(offsets[0].max()), log_probs.device
    clip, token = torch.arange(batch_size, device=device), torch.arange(width, device=device)
    rows, arc = clip[:, None, None], torch.arange(arc_count, device=device)

    # Padding with LOG_ZERO, by `max_offset` diagonals and one position, replaces bounds checks.
    log_alpha = log_probs.new_full((max_offset + diagonal_count, batch_size, 1 + width), LOG_ZERO)
    log_alpha[max_offset, :, 1] = 0
    shifted, source = (
        F.pad(log_probs, (0, 0, 1, 0, 0, 0, max_offset, 0), value=LOG_ZERO),
        token[:, None] + 1 - offsets[1],
    )
    for diagonal in range(1, diagonal_count):
        origin = max_offset + diagonal - offsets[0]
        log_alpha[max_offset + diagonal, :, 1:] = (
            log_alpha[origin, rows, source] + shifted[origin, rows, source, arc]
        ).logsumexp(-1)

    log_beta = log_probs.new_full((diagonal_count + max_offset, batch_size, width + 1), LOG_ZERO)
    log_beta[ends[0], clip, ends[1]] = 0
    log_suffix, target = torch.empty_like(log_probs), token[:, None] + offsets[1]
    for diagonal in reversed(range(diagonal_count)):
        log_suffix[diagonal] = log_probs[diagonal] + log_beta[diagonal + offsets[0], rows, target]
        log_beta[diagonal, :, :width] = torch.maximum(log_beta[diagonal, :, :width], log_suffix[diagonal].logsumexp(-1))
    return log_alpha[max_offset:, :, 1:], log_suffix


class Lattice(NamedTuple):
    """What the loss needs besides the differentiable inputs."""

    labels: Tensor  # [batch, U]
    margins: Tensor  # [batch, U], subtracted from the logit of each label
    sizes: list[tuple[int, int]]  # each clip's frame count and label count
    blank: int
    durations: Sequence[int]
    dtype: torch.dtype  # of the joint network's products


def compute_arc_posteriors(chunks: Sequence[Tensor], cells: Tensor, lattice: Lattice) -> tuple[Tensor, ...]:
    """From chunks of arc log-probabilities, return each clip's log-likelihood, the likely cells and their posteriors.

    The arcs of a cell are a blank with each duration, then the next token with each duration.
    """
    (clip, frame, position), device, sizes = cells.T, cells.device, lattice.sizes
    arc_log_probs = torch.cat([chunk.cpu() for chunk in chunks])[: len(cells)].flatten(1)
    frame_counts, label_counts = torch.tensor(sizes, device=device).T
    durations = torch.tensor([*lattice.durations, *lattice.durations], device=device)
    emits = (torch.arange(len(durations), device=device) >= len(lattice.durations)).long()
    next_frame = frame[:, None] + durations
    # A blank must advance, and only a blank may end the clip, exactly on its last frame.
    is_allowed = torch.where(
        emits == 1,
        (position < label_counts[clip])[:, None] & (next_frame < frame_counts[clip, None]),
        (durations > 0) & (next_frame <= frame_counts[clip, None]),
    )
    shape = (max(map(sum, sizes)) + 1, len(sizes), lattice.labels.shape[1] + 1, len(durations))
    log_probs, index = arc_log_probs.new_full(shape, LOG_ZERO), (frame + position, clip, position)
    log_probs[index] = arc_log_probs.masked_fill(~is_allowed, LOG_ZERO)
    offsets, ends = torch.stack([durations + emits, emits]), torch.stack([frame_counts + label_counts, label_counts])
    log_alpha, log_suffix = run_forward_backward(log_probs, offsets, ends)
    log_likelihood = log_suffix[0, :, 0].logsumexp(-1)
    posteriors = (log_alpha[index][:, None] + log_suffix[index] - log_likelihood[clip, None]).exp()
    is_active = posteriors.sum(1) > MIN_POSTERIOR
    return log_likelihood, cells[is_active], posteriors[is_active].unflatten(1, (2, -1))


class Joint(NamedTuple):
    encoder_output: Tensor
    predictor_output: Tensor
    weight: Tensor
    bias: Tensor

    def compute_logits(self, cells: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return for each cell its hidden state, its next token, its token logits and its duration logits."""
        (clip, frame, position), token_count = cells.T, len(self.weight) - len(lattice.durations)
        hidden = (self.encoder_output[clip, frame] + self.predictor_output[clip, position]).relu_().to(lattice.dtype)
        token, margin = (F.pad(each, (0, 1))[clip, position, None] for each in (lattice.labels, lattice.margins))
        token_logits, duration_logits = (
            torch.addmm(self.bias[rows, None], self.weight[rows], hidden.T).T.float()  # The faster order on a CPU.
            for rows in (slice(token_count), slice(token_count, None))
        )
        return hidden, token, token_logits.scatter_add_(1, token, -margin), duration_logits


class FusedJointLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, encoder_output: Tensor, predictor_output: Tensor, weight: Tensor, bias: Tensor, lattice: Lattice
    ) -> Tensor:
        joint = Joint(encoder_output, predictor_output, weight.to(lattice.dtype), bias.to(lattice.dtype))
        cells = list_cells(lattice.sizes)
        chunks = split_into_chunks(cells, weight.device)
        # Preallocated: small results allocated between the chunks' logits would fragment the heap.
        outputs = [encoder_output.new_empty(len(chunk), 2, len(lattice.durations)) for chunk in chunks]
        for chunk, output in zip(chunks, outputs, strict=True):
            _, token, token_logits, duration_logits = joint.compute_logits(chunk, lattice)
            blank_and_token = token_logits.gather(1, F.pad(token, (1, 0), value=lattice.blank))
            maximum = token_logits.T.amax(0)
            log_sum = token_logits.T.sub_(maximum).exp_().sum(0).log_() + maximum  # logsumexp, without a copy
            output[:] = (blank_and_token - log_sum[:, None])[:, :, None] + duration_logits.log_softmax(-1)[:, None]
        log_likelihood, *active = compute_arc_posteriors(outputs, cells, lattice)
        ctx.save_for_backward(*joint, *active)
        ctx.lattice = lattice
        return -log_likelihood.to(weight.device)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        """The posterior of an arc is the negative gradient of the loss by its log-probability."""
        *inputs, cells, posteriors = ctx.saved_tensors
        joint, lattice, trains_head = Joint(*inputs), ctx.lattice, any(ctx.needs_input_grad[2:])
        grads = [torch.zeros_like(each, dtype=torch.float32) for each in inputs[: 4 if trains_head else 2]]
        for chunk, posterior in zip(
            *(split_into_chunks(t, grad_loss.device) for t in (cells, posteriors)), strict=True
        ):
            posterior = posterior * grad_loss[chunk[:, 0], None, None]  # [cells, 2, durations]
            hidden, token, token_logits, duration_logits = joint.compute_logits(chunk, lattice)
            # Softmax gradient: probability x cell occupancy - arc posterior.
            grad_logits = torch.cat([token_logits.T.softmax(0), duration_logits.T.softmax(0)]).T
            grad_logits *= posterior.sum((1, 2))[:, None]
            grad_logits.scatter_add_(1, F.pad(token, (1, 0), value=lattice.blank), -posterior.sum(2))
            grad_logits[:, token_logits.shape[1] :] -= posterior.sum(1)
            cast_grad_logits = grad_logits.to(lattice.dtype)
            grad_hidden = (cast_grad_logits @ joint.weight).float() * (hidden > 0)
            for grad, index in zip(grads, chunk.T[1:], strict=False):  # by frame, then by position
                grad.flatten(0, 1).index_add_(0, chunk[:, 0] * grad.shape[1] + index, grad_hidden)
            if trains_head:
                grads[2] += cast_grad_logits.T @ hidden
                grads[3] += grad_logits.sum(0)
        return *grads, *[None] * (5 - len(grads))


def compute_tdt_loss(
    encoder_output: Tensor,
    predictor_output: Tensor,
    head: Any,
    labels: Tensor,
    frame_counts: Sequence[int],
    label_counts: Sequence[int],
    blank: int,
    durations: Sequence[int],
    margins: Tensor | None = None,
) -> Tensor:
    """Return each clip's loss [batch], for the logits head(relu(encoder_output + predictor_output)).

    encoder_output    [batch, T, joint_size]       clip i has frame_counts[i] frames
    predictor_output  [batch, U + 1, joint_size]   after the start token and after each label
    labels, margins   [batch, U]                   clip i has label_counts[i] tokens, which may be none
    """
    device_type, sizes = encoder_output.device.type, list(zip(frame_counts, label_counts, strict=True))
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else torch.float32
    margins = torch.zeros_like(labels, dtype=torch.float32) if margins is None else margins
    with torch.autocast(device_type, enabled=False):  # Only the joint network's products use the compute dtype.
        inputs = (encoder_output.float().contiguous(), predictor_output.float().contiguous(), head.weight, head.bias)
        return FusedJointLoss.apply(*inputs, Lattice(labels, margins, sizes, blank, durations, dtype))
