"""examples/train.py."""

import re

import numpy as np
import pytest

pytest.importorskip("matplotlib")
pytest.importorskip("sklearn")

import train


def test_it_learns_digits_and_plots_the_loss(tmp_path, capsys):
    train.main(["--plot", str(tmp_path / "loss.png")])
    assert float(re.search(r"accuracy ([\d.]+)%", capsys.readouterr().out)[1]) >= 95
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.any_lanes
def test_an_accelerator_follows_the_cpus_losses(device):
    np.testing.assert_allclose(train.train(1, device, 0)[0], train.train(1, "cpu", 0)[0], rtol=1e-3)
