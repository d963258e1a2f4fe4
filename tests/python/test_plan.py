"""Plans, their explanations, and the settings that they are bound to."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import stridewise as sw
from numerics import F16, F32, assert_same_bits, normal


def test_a_plan_runs_on_other_tensors():
    out = np.zeros((5, 3), F32)
    plan = sw.plan("linear", normal(5, 8), normal(3, 8), out=out)
    assert not out.any()
    for seed in (1, 2):
        x, weight = normal(5, 8, seed=seed), normal(3, 8, seed=seed)
        want = sw.linear(x, weight)
        assert_same_bits(plan(x, weight), want)
        assert_same_bits(plan(weight=sw.asarray(weight), input=x), want)
        assert plan(x, weight, out) is out
        assert_same_bits(out, want)


def test_numbers_belong_to_the_run():
    x = np.arange(4, dtype=F32)
    plan, other = sw.plan("add", x, 1.0, alpha=2), sw.plan("add", x, 5.0, alpha=3)
    assert plan(x, alpha=10).tolist() == [10, 11, 12, 13]
    assert plan(x, 0.25).tolist() == [0.5, 1.5, 2.5, 3.5]
    assert plan(x).tolist() == [2, 3, 4, 5]
    assert other(x).tolist() == [15, 16, 17, 18]
    sampler = sw.plan("sample", x, 0.99, top_k=2)
    assert [sampler(x), sampler(x, top_k=1), sampler(x, top_k=0), sampler(x, 0.0)] == [2, 3, 0, 3]
    with pytest.raises(ValueError, match=r"^sample: top_p: "):
        sampler(x, top_p=2)


def test_a_plan_keeps_its_attributes():
    x, weight, axes = normal(3, 4), normal(4), [0]
    plan = sw.plan("sum", x, axes)
    axes[0] = 1
    assert_same_bits(plan(x), sw.sum(x, 0))
    assert_same_bits(sw.plan("rms_norm", x, 4, weight, 2)(x, weight), sw.rms_norm(x, 4, weight, 2))


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"input": normal(3, 5)}, "input"),
        ({"input": normal(4, 3).T}, "input"),
        ({"input": normal(3, 4, dtype=F16)}, "input"),
        ({"dim": 0}, "dim"),
        ({"keepdim": True}, "keepdim"),
        ({"dtype": "float64"}, "dtype"),
        ({"out": np.zeros(6, F32)[::2]}, "out"),
    ],
)
def test_another_structure_is_refused(keywords, named):
    x, out = normal(3, 4), np.zeros(3, F32)
    with pytest.raises(ValueError, match=f"^sum: {named}: expected .* as planned, got "):
        sw.plan("sum", x, 1)(**{"input": x, "out": out} | keywords)
    assert not out.any()


def test_bad_plans_and_runs():
    x = normal(4)
    with pytest.raises(ValueError, match="no operator named 'frobnicate'"):
        sw.plan("frobnicate", x)
    with pytest.raises(IndexError, match=r"^sum: dim: "):
        sw.plan("sum", x, 1)
    with pytest.raises(TypeError, match=r"^add: other: "):
        sw.plan("add", x, x)(x)
    with pytest.raises(TypeError, match=r"^matmul: batch_invariant: "):
        sw.plan("matmul", x, x)(x, x, batch_invariant=True)
    with pytest.raises(ValueError, match=r"^silu: out: .* as planned"):
        sw.plan("silu", x, out=normal(8)[::2])(x)


def test_a_plan_outlives_the_cache():
    x = np.ones(6000, F32)
    plan = sw.plan("sum", x)
    assert [sw.sum(x[:n]) for n in range(6000)] == list(range(6000))
    assert plan(x) == 6000


X = np.empty((40, 50, 600), F32)
STEPS = {
    "add": ((X, X), "map", "merged axes [1200000]"),
    "silu": ((X.transpose(2, 0, 1),), "map", "merged axes [1200000]"),
    "mul": ((X[:, :, :500], 2), "map", "merged axes [2000, 500]"),
    "rearrange": ((X,), "copy", "merged axes [1200000]"),
    "sum": ((X, (1, 2)), "reduce", "30000"),
    "softmax": ((X, -1), "rows", "merged axes [2000]"),
    "linear": ((X, X[0]), "gemm", "2000"),
    "embedding": ((np.zeros((40, 50), int), X[0]), "gather", "merged axes [2000, 600]"),
    "scaled_dot_product_attention": ((X, X, X), "attention", "50 keys"),
    "sample": ((X, 0.5), "select", "merged axes [2000]"),
}


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("name", STEPS)
def test_explain(name):
    arguments, engine, merged = STEPS[name]
    for threads in (1, 3):
        sw.set_num_threads(threads)
        header, *_, steps = re.split(r"step \d+: ", sw.plan(name, *arguments).explain())
        assert header.startswith(f"{name} on cpu")
        assert steps.startswith(engine)
        assert merged in steps
        assert sw.get_instruction_set() in steps
        assert f" {threads} thread" in steps


def test_explain_of_small_and_empty_work():
    sw.set_num_threads(4)
    assert " 1 thread" in sw.plan("add", normal(8), 1).explain()
    assert "no steps" in sw.plan("add", normal(0), 1).explain()
    assert sw.plan("add", normal(8), 1).workspace_bytes == 0


def test_settings_bind_later_plans_only():
    sw.set_num_threads(2)
    plan = sw.plan("linear", X, X[0])
    before = plan.explain()
    sw.set_num_threads(5)
    sw.set_batch_invariant(True)
    sw.set_instruction_set("portable")
    settings = sw.get_num_threads(), sw.get_batch_invariant(), sw.get_instruction_set()
    assert settings == (5, True, "portable")
    assert plan.explain() == before
    assert "batch invariant" not in before
    assert re.search("(?s)batch invariant.*portable", sw.plan("linear", X, X[0]).explain())
    assert "batch invariant" not in sw.plan("linear", X, X[0], batch_invariant=False).explain()


def test_bad_settings_change_nothing():
    before = sw.get_num_threads(), sw.get_instruction_set()
    for threads in (0, -1, 2**40):
        with pytest.raises(ValueError, match=f"^set_num_threads: .*got {threads}"):
            sw.set_num_threads(threads)
    with pytest.raises(ValueError, match=r"portable.*got 'mmx'"):
        sw.set_instruction_set("mmx")
    assert (sw.get_num_threads(), sw.get_instruction_set()) == before


@pytest.mark.parametrize("name", [*sw.instruction_sets(), "", "mmx"])
def test_the_environment_sets_the_defaults(name):
    script = "import stridewise as sw; print(sw.get_instruction_set(), sw.get_num_threads())"
    environment = os.environ | {"STRIDEWISE_INSTRUCTION_SET": name, "OMP_NUM_THREADS": "3"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    if name == "mmx":
        assert done.returncode == 1
        assert re.search("ValueError: STRIDEWISE_INSTRUCTION_SET: .*got 'mmx'", done.stderr)
    else:
        assert done.stdout.split() == [name or sw.instruction_sets()[0], "3"]
