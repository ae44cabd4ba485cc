"""What the back ends share, on a stand-in whose second rank is a copy of the first."""

import numpy as np
import pytest
import tensorflow as tf

from tfbert.commands import self_test
from tfbert.distributed import LocalCommunicator
from tfbert.distributed.collectives import Collectives
from tfbert.distributed.devices import Device


class Mirrored(Collectives):
    name, size = "mirrored", 2

    def __init__(self, compress):
        super().__init__(0, 100, compress)
        self.sent = []

    def _sum(self, tensor, name):
        self.sent.append((tensor.dtype, tensor.shape.num_elements()))
        return tensor + tensor

    def _broadcast(self, tensor, name):
        return tensor

    def _gather(self, message):
        return [message, message]


@pytest.mark.parametrize("scale", [0, 1e-20, 1, 1e20])
def test_compression_keeps_float16s_digits_at_any_scale(scale):
    gradient, ranks = np.float32(scale * np.geomspace([-1e-7, 1e-7], [-1, 1], 50)), Mirrored(compress=True)
    loss, mean = tf.function(ranks.average)([tf.constant([1 / 3]), tf.constant(gradient)])
    assert (loss.numpy(), ranks.sent) == (np.float32(1 / 3), [(tf.float32, 2), (tf.float16, 100)])
    np.testing.assert_allclose(mean, gradient, rtol=2**-10)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_compression_does_not_hide_a_gradient_that_is_not_finite(value):
    for gradient in ([1.0, value], [value, 0.0]):
        assert not np.isfinite(Mirrored(compress=True).average([tf.zeros([1]), tf.constant(gradient)])[1]).all()


@pytest.mark.usefixtures("eagerly")
def test_the_self_test_finds_ranks_that_do_not_really_share(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(self_test, "own_device", lambda: Device("host", "H100", "0"))
    monkeypatch.setattr(self_test, "_FLOATS", 16)
    findings = {finding.subject: finding for finding in self_test.self_test(Mirrored(compress=False))}
    assert [finding.status for finding in findings.values()] == ["broken", "broken", "ok", "ok", "broken", "ok"]
    assert "2 ranks share GPU 0" in findings["Devices"].detail
    assert {finding.status for finding in self_test.self_test(LocalCommunicator())} == {"ok"}


def test_an_elastic_job_gives_up_on_a_collective_that_keeps_failing_and_names_the_cause(
    cli, toy, tmp_path, monkeypatch
):
    class Broken(Mirrored):
        elastic, regroupings = True, 0

        def _gather(self, message):
            tf.function(lambda: tf.debugging.check_numerics(np.nan, "no such device"))()

        def regroup(self):
            self.regroupings += 1

    ranks = Broken(compress=False)
    monkeypatch.setattr("tfbert.commands.process.connect", lambda *_: ranks)
    outcome = cli("pretrain", *toy.flags(), "--output", tmp_path)
    assert (outcome.code, ranks.regroupings) == (75, 4)
    assert "The back end says: no such device" in outcome.err.splitlines()[-1]
