"""The GPU benchmark, on the CPU and on tiny shapes."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.gpu import check
from benchmarks.gpu.portable import make_portable
from tests.support import python

LAMB = {"learning_rate": 1e-3, "epsilon": 1e-6, "weight_decay": 0.01, "max_trust_ratio": 10.0}
ALIASES = (
    "module @step attributes {mhlo.input_output_alias = [{alias = {parameter_number = 1 : i64}, "
    "output_index = array<i64: 0>}], mhlo.is_dynamic = false} {\n"
    "  func.func @main(%arg0: tensor<2xf32>, %arg1: tensor<2xf32>) -> tensor<2xf32> {\n"
)


@pytest.mark.peer
def test_a_written_step_replays_as_transformers_computes_it(tmp_path):
    pytest.importorskip("jax")
    model = "bert-tiny"
    written = python("-m", "benchmarks.gpu.write_steps", tmp_path, "--models", model, "--lengths", 32, "--tokens", 128)
    assert written.code == 0, written.err
    flags = ["--output", tmp_path / "gpu.json", "--steps", 1, "--peak-tflops", 2]
    flags += ["--compiler", "aot_eager"]  # Inductor would spend a minute in the C++ compiler.
    raced = python("-m", "benchmarks.gpu.race", tmp_path / f"{model}-32.json.gz", *flags)
    assert raced.code == 0, raced.out + raced.err

    result = json.loads((tmp_path / "gpu.json").read_text())[f"{model}-32"]
    assert all(0 < result["check"]["errors"][name] <= limit for name, limit in check.LIMITS.items())
    assert list(result["contenders"]) == ["tfbert", "transformers, eager", "transformers, compiled"]
    for found in result["contenders"].values():
        assert found["share_of_peak"] == pytest.approx(found["useful_tflops"] / 2)
        assert found["last_loss"] < result["check"]["float32_loss"]


@pytest.mark.parametrize(
    ("name", "factor", "expected"),
    [
        ("small", 1.0, []),
        ("small", 0.0, ["worst_gradient"]),
        ("large", 1.1, ["gradient"]),
        ("small", np.nan, ["gradient", "worst_gradient"]),
    ],
)
def test_the_check_finds_a_wrong_gradient(name, factor, expected):
    gradient = {"large": np.ones((10, 10), np.float32), "small": np.full(4, 0.01, np.float32)}
    found = check.Outcome(7.0, 10.0, gradient | {name: gradient[name] * factor})
    errors = check.gradient_errors(found, check.Outcome(7.0, 10.0, gradient))
    assert check.exceeded(errors | {"worst_update": 0.0}) == expected


def test_the_check_finds_an_update_without_its_trust_ratio():
    weight, gradient = np.full((2, 2), 0.5, np.float32), np.ones((2, 2), np.float32)

    def error(change):
        return check.update_error(SimpleNamespace(lamb=LAMB), {"w": weight}, {"w": gradient}, {"w": weight + change})

    assert error(-0.5e-3) < check.LIMITS["worst_update"] < error(-1e-3)


def test_updated_variables_are_donated():
    text, aliases = make_portable(ALIASES)
    assert aliases == {1: 0}
    assert "(%arg0: tensor<2xf32>, %arg1: tensor<2xf32> {tf.aliasing_output = 0 : i32})" in text


def test_an_op_that_is_not_stablehlo_is_refused():
    with pytest.raises(ValueError, match=r"mhlo\.topk is not StableHLO"):
        make_portable(ALIASES + "    %0:2 = mhlo.topk(%arg0, k = 1)\n")
