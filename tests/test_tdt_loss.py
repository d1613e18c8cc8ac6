import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers.loss.loss_tdt import tdt_loss as stock_tdt_loss

from hometune.parakeet import tdt_loss
from hometune.parakeet.tdt_loss import compute_tdt_loss

VOCABULARY_SIZE, BLANK = 12, 11


@given(
    st.lists(st.tuples(st.integers(1, 24), st.integers(0, 9)), min_size=1, max_size=4),
    st.sampled_from([[0, 1, 2, 3, 4], [0, 1], [0, 1, 3]]),
    st.sampled_from([1, 9]),  # At 9 the model is confident, and the backward pass skips most cells.
    st.integers(0, 999),
)
def test_value_and_gradients_match_transformers(sizes, durations, logit_scale, seed):
    torch.manual_seed(seed)
    frame_counts, label_counts = zip(*sizes, strict=True)
    encoded, predicted = (
        torch.randn(len(sizes), n, 8, requires_grad=True) for n in (max(frame_counts), max(label_counts) + 1)
    )
    head, labels = (
        torch.nn.Linear(8, VOCABULARY_SIZE + len(durations)),
        torch.randint(BLANK, (len(sizes), max(label_counts))),
    )
    head.weight.data *= logit_scale
    margins = seed % 2 * torch.randn(labels.shape)
    offsets = torch.nn.functional.one_hot(labels, head.out_features) * margins[..., None]
    offsets = offsets * (torch.arange(labels.shape[1]) < torch.tensor(label_counts)[:, None])[..., None]
    logits = (
        head((encoded[:, :, None] + predicted[:, None]).relu())
        - torch.nn.functional.pad(offsets, (0, 0, 0, 1))[:, None]
    )
    logits, margins = logits.tensor_split([VOCABULARY_SIZE], -1), offsets.sum(-1)
    expected = stock_tdt_loss(*logits, labels, *torch.tensor(sizes).T, BLANK, durations, reduction="none")
    actual = compute_tdt_loss(encoded, predicted, head, labels, frame_counts, label_counts, BLANK, durations, margins)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)
    inputs, weights = [encoded, predicted, head.weight, head.bias], torch.rand(len(sizes)) + 0.1
    for gradient, expected_gradient in zip(
        *(torch.autograd.grad(loss @ weights, inputs) for loss in (actual, expected)), strict=True
    ):
        assert (gradient - expected_gradient).norm() <= 1e-3 * expected_gradient.norm()


def test_empty_label_has_a_finite_loss_and_gradient():
    encoded, head = torch.randn(1, 5, 8, requires_grad=True), torch.nn.Linear(8, VOCABULARY_SIZE + 2)
    loss = compute_tdt_loss(
        encoded, torch.zeros(1, 1, 8), head, torch.zeros(1, 0, dtype=torch.long), [5], [0], BLANK, [0, 1]
    )
    tokens, durations = (part.log_softmax(-1) for part in head(encoded.relu())[0].tensor_split([VOCABULARY_SIZE], -1))
    assert loss.item() == pytest.approx(-(tokens[:, BLANK] + durations[:, 1]).sum().item(), rel=1e-5)
    assert torch.autograd.grad(loss, encoded)[0].isfinite().all()


def test_device_sees_no_new_shape_for_new_clip_lengths(monkeypatch):
    shapes = set()

    class ShapeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            shapes.add((operator, *(leaf.shape for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))))
            return operator(*args, **(kwargs or {}))

    for name in ("list_cells", "split_into_chunks", "compute_arc_posteriors"):  # These run on the CPU.
        monkeypatch.setattr(tdt_loss, name, _disable_current_modes()(getattr(tdt_loss, name)))
    head, counts = torch.nn.Linear(8, VOCABULARY_SIZE + 2), []
    for frame_counts, label_counts in [([24, 20], [7, 3]), ([9, 17], [2, 5]), ([23, 22], [7, 7])]:
        inputs = (torch.randn(2, 24, 8, requires_grad=True), torch.randn(2, 8, 8), head, torch.randint(BLANK, (2, 7)))
        head.zero_grad()
        with ShapeRecorder():
            compute_tdt_loss(*inputs, frame_counts, label_counts, BLANK, [0, 1]).sum().backward()
        counts.append(len(shapes))
    assert 20 < counts[0] == counts[-1]
