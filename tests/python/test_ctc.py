"""CTC beyond its rows of the operator table: PyTorch's forms, long targets and bad values."""

import itertools

import numpy as np
import pytest

import stridewise as sw
from devices import Operators
from numerics import F32, F64, assert_close, assert_same_bits, normal
from table import ctc as reference

LOG_PROBS = reference.log_softmax(normal(12, 3, 5, dtype=F64))
TARGETS = np.array([[1, 2, 2, 4], [3, 3, 3, 3], [4, 1, 2, 1]])
FRAMES, LENGTHS = np.array([12, 6, 9]), np.array([4, 4, 2])  # the second sample is impossible
CONCATENATED = TARGETS[np.arange(4) < LENGTHS[:, None]]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_every_form_agrees_with_torch(torch, reduction, zero_infinity):
    tensor = torch.tensor
    batch = tensor(LOG_PROBS)
    for log_probs, *rest in (
        (batch, tensor(TARGETS), tensor(FRAMES), tensor(LENGTHS)),
        (batch, tensor(CONCATENATED), (12, 6, 9), [4, 4, 2]),
        (batch, tensor(TARGETS).double(), tensor(FRAMES)[:, None], tensor(LENGTHS).int()),
        (batch, tensor(TARGETS), (0, 0, 3), (0, 1, 0)),
        (batch, tensor(TARGETS - 1), (12, 12, 9), (3, 4, 3)),  # with the blank among the labels
        (batch[:, 0], tensor(TARGETS[0]), tensor(11), tensor(4)),
        (batch[:, 0], tensor(TARGETS[:1]), (11,), (3,)),
    ):
        arguments = (*rest, 0, reduction, zero_infinity)
        leaf = log_probs.clone().requires_grad_()
        want = torch.nn.functional.ctc_loss(leaf, *arguments)
        grad = torch.full_like(want, 1.5)
        want.backward(grad)
        torch.testing.assert_close(sw.ctc_loss(log_probs, *arguments), want.detach())
        got = sw.ctc_loss_backward(grad, log_probs, *arguments)
        torch.testing.assert_close(got, leaf.grad, equal_nan=True)


def test_the_cann_operators_agree_with_torch(torch):
    operands = (torch.tensor(LOG_PROBS), torch.tensor(CONCATENATED), [12, 6, 9], [4, 4, 2])
    losses, log_alpha = sw.cann.ctc_loss_v2(*operands, 0, "sum", True)
    want_losses, want_alpha = torch.ops.aten._ctc_loss(*operands, 0, True)
    torch.testing.assert_close(losses, want_losses)
    assert log_alpha.shape == want_alpha.shape
    for n, (frames, length) in enumerate(zip(FRAMES, LENGTHS, strict=True)):
        part = np.s_[n, :frames, : 2 * length + 1]
        torch.testing.assert_close(log_alpha[part], want_alpha[part])
    grad = torch.tensor([1.0, 2.0, -3.0]).double()
    for zero_infinity in (False, True):
        saved = (want_losses, want_alpha, 0)
        torch.testing.assert_close(
            sw.cann.ctc_loss_v2_grad(grad, *operands, *saved, "mean", zero_infinity),
            torch.ops.aten._ctc_loss_backward(grad, *operands, *saved, zero_infinity),
            equal_nan=True,
        )


def test_the_likelihood_is_the_sum_over_all_paths():
    log_probs = LOG_PROBS[:6, 0, :3]
    totals = {}
    for path in itertools.product(range(3), repeat=6):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != 1)
        totals[labels] = totals.get(labels, 0) + np.exp(log_probs[range(6), path].sum())
    for labels, total in totals.items():
        loss = sw.ctc_loss(log_probs, np.array(labels, int), 6, len(labels), 1, "none")
        assert loss == pytest.approx(-np.log(total), 1e-12)


@pytest.fixture(scope="module")
def long_sample():
    operands = {
        "log_probs": reference.log_softmax(normal(1250, 1, 9)),
        "targets": 1 + np.random.default_rng(0).integers(8, size=(1, 1030)),
        "input_lengths": np.array([1250]),
        "target_lengths": np.array([1030]),
    }
    wide = operands | {"log_probs": operands["log_probs"].astype(F64)}
    losses, log_alpha = reference.loss_and_alpha(**wide)
    return operands, losses, reference.ctc_loss_v2_grad([1], losses, log_alpha, **wide)


@pytest.mark.any_lanes
def test_long_targets_keep_their_precision(ops, long_sample):
    """Sums of logarithms in float32 would be off by 1e-3 here."""
    operands, losses, gradient = long_sample
    assert_close(ops.ctc_loss(**operands, reduction="none"), losses, 1)
    assert np.abs(ops.ctc_loss_backward(1.0, **operands, reduction="sum") - gradient).max() < 1e-5


def test_masked_classes_get_no_gradient_and_nan_spreads(ops):
    operands = (TARGETS, np.array([12, 12, 9]), LENGTHS, 0, "none")
    log_probs = LOG_PROBS.astype(F32)
    log_probs[3, 0, 2], log_probs[4, 0, 1], log_probs[5, 2] = -np.inf, -1e30, np.nan
    log_probs[9:, 1] = log_probs[9:, 2] = -1e30
    losses = ops.ctc_loss(log_probs, *operands)
    assert losses[1] == pytest.approx(3e30)
    assert np.isnan(losses[2])
    gradient = ops.ctc_loss_backward(np.ones(3, F32), log_probs, *operands)
    assert gradient[3, 0, 2] == gradient[4, 0, 1] == 0
    assert np.abs(gradient[:, 0].sum(-1) - np.exp(log_probs[:, 0]).sum(-1) + 1).max() < 1e-5
    assert np.isnan(gradient[:9, 2]).all()
    assert (gradient[9:, 2] == 0).all()


def test_a_sample_has_the_same_bits_in_any_batch_and_on_any_threads():
    log_probs = reference.log_softmax(normal(60, 7, 20))
    targets = 1 + np.random.default_rng(0).integers(19, size=(7, 25))
    lengths = np.arange(7) * 4
    alone = [
        sw.ctc_loss_backward(1.0, log_probs[:, n], targets[n], 60, lengths[n], reduction="sum")
        for n in range(7)
    ]
    for threads in (1, 2, 3, 7):
        sw.set_num_threads(threads)
        got = sw.ctc_loss_backward(1.0, log_probs, targets, [60] * 7, lengths, reduction="sum")
        assert_same_bits(got, np.stack(alone, 1))


def spoiled(array, value):
    array = array.copy()
    array.flat[1] = value
    return array


BAD_VALUES = [
    (
        {"targets": spoiled(TARGETS, 5)},
        IndexError,
        "targets: expected labels among 5 classes, got 5",
    ),
    ({"targets": spoiled(TARGETS, -1)}, IndexError, "targets: .* got -1"),
    ({"targets": spoiled(CONCATENATED, 2**40)}, IndexError, f"targets: .* got {2**40}"),
    ({"targets": CONCATENATED[:-1]}, ValueError, "target_lengths: expected a sum of 9 .* got 10"),
    ({"input_lengths": spoiled(FRAMES, 13)}, ValueError, "input_lengths: .* below 13, got 13"),
    ({"input_lengths": spoiled(FRAMES, -1)}, ValueError, "input_lengths: .* got -1"),
    ({"target_lengths": spoiled(LENGTHS, 5)}, ValueError, "target_lengths: .* below 5, got 5"),
    ({"target_lengths": spoiled(LENGTHS, -(2**62))}, ValueError, "target_lengths: .* got -"),
]
GOOD = {
    "log_probs": LOG_PROBS.astype(F32),
    "targets": TARGETS,
    "input_lengths": FRAMES,
    "target_lengths": LENGTHS,
}


@pytest.mark.parametrize("on", sw.devices())
def test_bad_labels_and_lengths_are_errors_that_write_nothing(on):
    ops = Operators(on)
    for change, error, message in BAD_VALUES:
        for name, shape, grad in (("ctc_loss", (), ()), ("ctc_loss_backward", (12, 3, 5), (1.0,))):
            out = np.full(shape, 7, F32)
            with pytest.raises(error, match=f"{name}: {message}"):
                getattr(ops, name)(*grad, **GOOD | change, out=out)
            assert (out == 7).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"blank": 5}, IndexError, "blank: expected one of 5 classes, got 5"),
        ({"blank": -1}, IndexError, "blank: expected"),
        ({"targets": TARGETS[:2]}, ValueError, "targets: expected 3 rows"),
        ({"input_lengths": (12, 6)}, ValueError, "input_lengths: expected 3 values"),
        ({"target_lengths": (1.0, 2.0, 3.0)}, TypeError, "target_lengths: expected an integer"),
        ({"log_probs": np.zeros(3, F32)}, ValueError, "log_probs: expected 2 to 3 axes"),
        ({"reduction": "batchmean"}, ValueError, "reduction: expected one of"),
    ],
)
def test_bad_calls(change, error, message):
    with pytest.raises(error, match=message):
        sw.ctc_loss(**GOOD | change)


def test_a_log_alpha_that_is_too_narrow_is_refused():
    losses, log_alpha = sw.ctc_loss_v2(**GOOD, max_target_length=6)
    assert log_alpha.shape == (3, 12, 13)
    with pytest.raises(ValueError, match=r"target_lengths: .* below 4, got 4"):
        sw.ctc_loss_v2(**GOOD, max_target_length=3)
    with pytest.raises(ValueError, match=r"target_lengths: .* below 4, got 4"):
        sw.ctc_loss_v2_grad(losses, *GOOD.values(), losses, log_alpha[..., :8])


def test_lengths_and_targets_may_stay_on_the_host(device):
    log_probs = sw.asarray(GOOD["log_probs"], device)
    got = sw.ctc_loss(log_probs, TARGETS, (12, 6, 9), LENGTHS, zero_infinity=True)
    assert got.device == device
    assert_close(got.numpy(), sw.ctc_loss(**GOOD, zero_infinity=True), 4)
