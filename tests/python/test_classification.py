"""Losses over classes, beyond their rows of the operator table."""

import itertools
import math

import numpy as np
import pytest

import stridewise as sw
from devices import Operators
from numerics import BF16, F16, F32, F64, assert_close, assert_same_bits, normal, widened
from samples import Sample
from table import classification as reference

LOGITS = normal(3, 4)
TARGET = np.array([0, 3, 1])
KEYWORDS = (
    *({"reduction": name} for name in ("none", "mean", "sum", "elementwise_mean")),
    {"size_average": False},
    {"reduce": False, "reduction": "sum"},
    {"size_average": True, "reduce": True, "reduction": "none"},
    {"ignore_index": -1},
)


def assert_like_torch(torch, name, inputs, *arguments, **keywords):
    leaves = [x.clone().requires_grad_() for x in inputs]
    want = getattr(torch.nn.functional, name)(*leaves, *arguments, **keywords)
    got = getattr(sw, name)(*inputs, *arguments, **keywords)
    torch.testing.assert_close(got, want.detach(), equal_nan=True)
    grad = torch.rand_like(want)
    got = getattr(sw, f"{name}_backward")(grad, *inputs, *arguments, **keywords)
    got = tuple(got) if len(inputs) > 1 else (got,)
    torch.testing.assert_close(got, torch.autograd.grad(want, leaves, grad), equal_nan=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("shape", [(5,), (4, 5), (0, 5), (2, 5, 3), (2, 5, 0), (2, 5, 3, 2)])
def test_every_keyword_agrees_with_torch(torch, shape):
    torch.manual_seed(0)
    x = torch.randn(shape).double()
    indices = torch.randint(5, shape[:1] + shape[2:] if len(shape) > 1 else ())
    for keywords, weight in itertools.product(KEYWORDS, (None, torch.rand(5).double())):
        ignored = torch.full_like(indices, keywords.get("ignore_index", -100))
        for target in (indices, indices.where(indices != 2, ignored), ignored):
            assert_like_torch(torch, "nll_loss", [x], target, weight, **keywords)
        for target, smoothing in itertools.product(
            (indices, indices.where(indices != 2, ignored), ignored, torch.rand_like(x)),
            (0.0, 0.3, 1.0),
        ):
            assert_like_torch(
                torch, "cross_entropy", [x], target, weight, **keywords, label_smoothing=smoothing
            )


def test_the_corners_of_torchs_forms(torch):
    x, target = torch.tensor(LOGITS), torch.tensor(TARGET)
    for name in ("cross_entropy", "nll_loss"):
        assert_like_torch(torch, name, [x], target.byte(), None, None, 3, None, "sum")
        torch.testing.assert_close(
            getattr(sw, name)(x[0], target[:1], reduction="none"),
            getattr(torch.nn.functional, name)(x[0], target[:1], reduction="none"),
        )
        assert_like_torch(torch, name, [x[:, :0]], torch.full((3,), -100), reduction="none")
    for reduction in ("none", "mean", "sum"):
        assert_like_torch(torch, "cross_entropy", [x[:, :0]], x[:, :0], reduction=reduction)
    assert_like_torch(torch, "cross_entropy", [x], target, torch.zeros(4))
    weight = torch.randn(6, 4)
    assert_like_torch(
        torch, "linear_cross_entropy", [x, weight], target, ignore_index=None, options=None
    )


@pytest.mark.any_lanes
@pytest.mark.parametrize("logit", [1e4, -3e8, 1e30])
def test_the_maximum_is_never_added_back(ops, logit):
    x = np.full((3, 4), logit, F32)
    assert_close(ops.cross_entropy(x, TARGET), math.log(4), 2)
    assert_close(ops.cross_entropy(x, TARGET, label_smoothing=0.1), math.log(4), 3)
    assert_close(ops.cross_entropy(x, np.full((3, 4), 0.25, F32)), math.log(4), 2)
    want = 0.25 - np.eye(4)[TARGET]
    assert_close(ops.cross_entropy_backward(1.0, x, TARGET, reduction="sum"), want, 2)


@pytest.mark.any_lanes
def test_a_confident_prediction_keeps_its_relative_accuracy(ops):
    x = np.array([[30, 0, 1, 2], [-5, 0, 1, 60], [0, 9, -np.inf, 0]], F32)
    others = np.where(np.eye(4)[TARGET], 0, np.exp(x.astype(F64) - x.max(1, keepdims=True))).sum(1)
    assert_close(ops.cross_entropy(x, TARGET, reduction="none"), np.log1p(others), 4)
    gradient = ops.cross_entropy_backward(1.0, x, TARGET, reduction="sum")
    assert_close(gradient[range(3), TARGET], -others / (1 + others), 4)


def test_neither_the_sum_nor_the_count_need_fit_float16():
    x, target = np.full((90_000, 2), -2, F16), np.zeros(90_000, np.uint8)
    assert sw.nll_loss(x, target) == 2
    assert sw.cross_entropy(x, target) == F16.type(math.log(2))


def test_targets_beyond_the_integers_of_float32():
    """Rows repeat one element, so only the target's own is told apart by its position."""
    classes = 2**24 + 3
    x = np.broadcast_to(BF16.type(0), (2, classes))
    losses = sw.cross_entropy(x, np.array([2**24, 2**24 + 1]), None, None, 2**24, reduction="none")
    assert_close(losses, [0, math.log(classes)])


@pytest.mark.parametrize("on", sw.devices())
def test_a_bad_target_is_an_error_that_writes_nothing(on):
    ops = Operators(on)
    calls = {
        "cross_entropy": ((LOGITS,), ()),
        "nll_loss": ((LOGITS,), ()),
        "cross_entropy_backward": ((1.0, LOGITS), (3, 4)),
        "nll_loss_backward": ((1.0, LOGITS), (3, 4)),
        "linear_cross_entropy": ((LOGITS, normal(4, 4)), ()),
    }
    for (name, (operands, shape)), bad in itertools.product(calls.items(), (4, -1, 2**32)):
        out = np.full(shape, 7, F32)
        message = f"{name}: target: expected one of 4 classes, or ignore_index, got {bad}"
        with pytest.raises(IndexError, match=message):
            getattr(ops, name)(*operands, np.array([0, bad, 1]), out=out)
        assert (out == 7).all()


@pytest.mark.any_lanes
def test_targets_out_of_range_may_be_ignored(ops):
    want = ops.cross_entropy(LOGITS, np.array([-100, 3, -100]), reduction="none")
    for target in (np.array([4, 3, -1]), np.array([2**40, 3, -(2**63)])):
        got = ops.cross_entropy(LOGITS, target, reduction="none", ignore_out_of_range=True)
        assert_same_bits(got, want)
        assert got[0] == got[2] == 0


def test_a_uint64_target_is_never_the_negative_ignore_index():
    with pytest.raises(IndexError, match=str(2**64 - 100)):
        sw.cross_entropy(LOGITS, np.array([0, -100, 1]).astype(np.uint64))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": TARGET[:2]}, ValueError, r"target: expected shape \[3\] for class indices"),
        ({"target": TARGET.astype(F32)}, ValueError, r"target: expected shape \[3, 4\] for prob"),
        ({"target": TARGET > 0}, TypeError, "target: expected an integer dtype"),
        ({"target": LOGITS.astype(F64)}, TypeError, "target: expected dtype float32"),
        ({"target": LOGITS, "ignore_index": 1}, ValueError, "ignore_index: expected none"),
        ({"weight": normal(3)}, ValueError, r"weight: expected shape \[4\]"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing: expected a number from 0 to 1"),
        ({"label_smoothing": math.nan}, ValueError, "label_smoothing: expected"),
        ({"input": LOGITS.astype(int)}, TypeError, "input: expected a floating-point dtype"),
        ({"grad": normal(3)}, ValueError, "grad: expected"),
    ],
)
def test_bad_calls(change, error, message):
    with pytest.raises(error, match=message):
        sw.cross_entropy_backward(**{"grad": 1.0, "input": LOGITS, "target": TARGET} | change)


def test_the_bits_do_not_depend_on_the_threads():
    x, weight = normal(300, 40), normal(1100, 40)
    target, logits = np.arange(300) * 3, x @ weight.T

    def results(threads):
        sw.set_num_threads(threads)
        return (
            sw.cross_entropy(logits, target),
            sw.cross_entropy_backward(1.0, logits, target),
            sw.linear_cross_entropy(x, weight, target),
            *sw.linear_cross_entropy_backward(1.0, x, weight, target),
        )

    wants = results(1)
    for threads in (2, 3, 7):
        for got, want in zip(results(threads), wants, strict=True):
            assert_same_bits(got, want)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_no_workspace_is_as_large_as_the_logits(dtype):
    sw.set_num_threads(2)
    rows, hidden, classes = 8192, 512, 128_256
    target = np.zeros(rows, np.int64)
    logits = np.empty((256, classes), dtype)
    for name, grad in (("cross_entropy", ()), ("cross_entropy_backward", (1.0,))):
        plan = sw.plan(name, *grad, logits, target[:256], label_smoothing=0.1)
        assert plan.workspace_bytes < logits.nbytes / 50
    x, weight = np.empty((rows, hidden), dtype), np.empty((classes, hidden), dtype)
    for name, grad in (("linear_cross_entropy", ()), ("linear_cross_entropy_backward", (1.0,))):
        plan = sw.plan(name, *grad, x, weight, target, bias=weight[:, 0])
        assert plan.workspace_bytes < 80 << 20 < rows * classes * 4 / 40


def test_a_16_bit_weight_gets_a_gradient_that_is_rounded_once():
    """The second round has several tiles of rows, and of classes."""
    x, weight = normal(600, 320, dtype=BF16), (normal(1100, 320) / 16).astype(BF16)
    target = np.arange(600) * 13 % 1100
    target[::7] = -100
    operands = {"input": x, "linear_weight": weight, "target": target, "label_smoothing": 0.125}
    assert "cross_entropy_gradient_part" in (
        sw.plan("linear_cross_entropy_backward", 1.0, **operands).explain()
    )
    wide = {name: widened(value) for name, value in operands.items()}
    wants = reference.linear_cross_entropy_backward(grad=1.0, **wide)
    for got, want in zip(sw.linear_cross_entropy_backward(1.0, **operands), wants, strict=True):
        assert_close(got, want, 0.5, 64 * np.abs(want).max())


@pytest.mark.any_lanes
def test_the_second_round_on_a_device(device):
    sample = Sample("linear_cross_entropy_backward.smoothed", "float16", ((129,), 66, (70,)))
    assert "cross_entropy_gradient_part" in sample.plan(device).explain()
    sample.run(device)


def test_a_layer_takes_any_batch_axes():
    x, weight, target = (
        normal(2, 5, 8).swapaxes(0, 1),
        normal(6, 8),
        np.arange(10).reshape(5, 2) % 6,
    )
    flat = (x.reshape(10, 8), weight, target.reshape(10))
    want = sw.linear_cross_entropy(*flat, reduction="none").reshape(5, 2)
    out = np.empty((2, 5), F32).T
    assert_same_bits(sw.linear_cross_entropy(x, weight, target, reduction="none", out=out), want)
    got = sw.linear_cross_entropy_backward(out, x, weight, target, reduction="none")
    wants = sw.linear_cross_entropy_backward(want.reshape(10), *flat, reduction="none")
    assert_same_bits(got[0], wants[0].reshape(x.shape))
    assert_same_bits(got[1], wants[1])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_cann_likelihood_agrees_with_torch(torch, reduction):
    aten, code = torch.ops.aten, ["none", "mean", "sum"].index(reduction)
    x, weight, target = torch.randn(2, 4, 3, 5), torch.rand(4), torch.randint(4, (2, 3, 5))
    loss, total = sw.cann.nll_loss(x, target.int(), weight, reduction, 1)
    want, want_total = aten.nll_loss2d_forward(x, target, weight, code, 1)
    torch.testing.assert_close(loss, want)
    if reduction != "none":
        torch.testing.assert_close(total, want_total)
    grad, total = torch.randn_like(want), torch.tensor(2.5)
    torch.testing.assert_close(
        sw.cann.nll_loss_grad(x, grad, target.byte(), weight, total[None], reduction, 1),
        aten.nll_loss2d_backward(grad, x, target, weight, code, 1, total),
    )


def test_the_partial_forms_agree_with_cross_entropy():
    probs, one_hot = sw.softmax(LOGITS, -1), np.eye(4, dtype=F32)[TARGET]
    want = sw.cross_entropy_backward(1.0, LOGITS, TARGET)
    assert_close(sw.cross_entropy_loss_backward(probs, one_hot), widened(want), 4, 1)

    fused = sw.cann.fused_cross_entropy_loss_with_max_sum
    peak = LOGITS.max(1)
    vectors = (peak, np.exp(LOGITS - peak[:, None]).sum(1), LOGITS[range(3), TARGET] - peak)
    want = sw.cross_entropy(LOGITS, TARGET, reduction="none")
    assert_close(fused(*vectors), widened(want), 4, 4)
    assert_close(fused(*vectors, None, None, LOGITS[:, 2:]).softmax, widened(probs[:, 2:]), 6)
    for name, value in (("input", LOGITS), ("weight", LOGITS), ("label_smoothing", 0.1)):
        with pytest.raises(ValueError, match=f"{name}: expected"):
            fused(*vectors, **{name: value})


def test_a_lone_weight_keyword_is_the_layers():
    x, weight = np.eye(3, 5, dtype=F32), np.arange(20, dtype=F32).reshape(4, 5) ** 2 / 99
    named = {"x": x, "weight": weight, "target": TARGET}
    assert sw.linear_cross_entropy(**named) == sw.linear_cross_entropy(x, weight, TARGET)
    want = sw.linear_cross_entropy_backward(1, x, weight, TARGET)[1]
    assert (sw.linear_cross_entropy_backward(1, **named)[1] == want).all()
