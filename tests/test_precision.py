"""`--precision auto`. The processor is a stand-in, and the toy model counts as large enough."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import tfbert
from tests.support import CONFIG, assert_same_weights, read_lines, read_weights
from tests.tasks.test_every_family import back_to_step
from tfbert.distributed import devices

SHORT = ["--steps", 2, "--checkpoint-every", 1, "--eval-every", 0, "--total-batch-size", 4, "--num-buckets", 1]
NATIVE = "avx512f avx512_bf16"


@pytest.fixture
def processor(monkeypatch, tmp_path):
    """Sets the flags of the processor, which starts as one with bfloat16."""
    monkeypatch.setattr("tfbert.config.defaults.BFLOAT16_WIDTH", CONFIG.hidden_size)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [])
    monkeypatch.setattr(devices, "_CPU_INFO", tmp_path / "cpuinfo")
    for name in ("TF_ENABLE_ONEDNN_OPTS", "ONEDNN_MAX_CPU_ISA"):
        monkeypatch.delenv(name, raising=False)

    def set_flags(flags):
        (tmp_path / "cpuinfo").write_text(f"flags\t: fpu {flags} sse\n")

    set_flags(NATIVE)
    return set_flags


def record_of(run):
    return json.loads((run / "run.json").read_text())


@pytest.mark.parametrize(
    ("flags", "environment", "expected"),
    [
        (NATIVE, {}, True),
        ("amx_bf16", {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}, True),
        ("avx512f avx512_vnni", {}, False),
        ("asimd bf16 svebf16", {}, False),
        (NATIVE, {"TF_ENABLE_ONEDNN_OPTS": "0"}, False),
        (NATIVE, {"ONEDNN_MAX_CPU_ISA": "avx2"}, False),
    ],
)
def test_which_processors_have_bfloat16(processor, monkeypatch, flags, environment, expected):
    processor(flags)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert devices.has_bfloat16() == expected


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True), ((10, 0), True)])
def test_a_gpu_decides_in_place_of_the_processor(processor, monkeypatch, capability, expected):
    processor("avx2" if expected else NATIVE)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["gpu"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: {"compute_capability": capability})
    assert devices.has_bfloat16() == expected


def test_one_rank_without_bfloat16_decides_for_all(processor):
    assert devices.all_have_bfloat16(SimpleNamespace(gather=lambda own: [own, True]))
    assert not devices.all_have_bfloat16(SimpleNamespace(gather=lambda own: [own, False]))


@pytest.mark.usefixtures("eagerly")
def test_a_run_keeps_its_bfloat16_except_where_that_is_emulated(cli, labelled, processor, tmp_path):
    run = tmp_path / "run"
    command = [*labelled["classify"].command, *SHORT, "--output", run]
    first = cli(*command)
    assert ", bfloat16, " in first.err
    assert record_of(run)["settings"]["precision"] == "bfloat16"
    finished = read_weights(run)

    def resumed(*flags):
        back_to_step(run, 1)
        outcome = cli(*command, *flags)
        assert "Resuming after step 1." in outcome.err
        return outcome.err

    processor("avx2")
    said = resumed()
    assert "goes on in float32" in said
    assert ", float32, " in said
    assert read_lines(run / "starts.jsonl")[-1]["changed"] == {"precision": "float32"}
    assert "which makes it slow" in resumed("--precision", "bfloat16")
    assert_same_weights(read_weights(run), finished, 0)
    processor(NATIVE)
    assert "float32" not in resumed("--precision", "auto")
    assert_same_weights(read_weights(run), finished, 0)

    # Its score is that of float32.
    model = tfbert.load(run)
    exact, rounded = (model.evaluate(labelled["classify"].held_out, precision=name) for name in ("float32", "auto"))
    assert first.json_lines()[0]["loss"] == pytest.approx(exact["loss"], rel=1e-6)
    assert rounded["loss"] == pytest.approx(exact["loss"], rel=0.01)
    assert rounded["loss"] != pytest.approx(exact["loss"], rel=1e-6)


@pytest.mark.usefixtures("eagerly")
def test_a_run_that_began_in_float32_stays_so(cli, labelled, processor, tmp_path):
    command = [*labelled["classify"].command, *SHORT, "--output", tmp_path / "run"]
    processor("avx2")
    assert ", float32, " in cli(*command).err
    back_to_step(tmp_path / "run", 1)
    processor(NATIVE)
    cli(*command, "--precision", "bfloat16").assert_refused("--precision was float32")
    assert ", float32, " in cli(*command).err


@pytest.mark.parametrize(("task", "field"), [("regress", "value"), ("embed", "embedding")])
def test_predict_takes_bfloat16_only_for_many_texts(labelled, trained, processor, task, field):
    texts = [{"text": row.get("positive")} | row for row in read_lines(labelled[task].held_out)]
    model = tfbert.load(trained(task))
    few, many, exact = (
        np.array([answer[field] for answer in model.predict(texts[:count], precision=precision)])
        for count, precision in [(15, None), (16, None), (16, "float32")]
    )
    np.testing.assert_allclose(few, exact[:15], atol=1e-6)
    assert 1e-6 < np.abs(many - exact).max() < 0.05


@pytest.mark.usefixtures("eagerly")
def test_a_teachers_bfloat16_is_kept_apart_and_never_stops_a_run(cli, labelled, trained, processor, tmp_path):
    command = [
        *labelled["classify"].command,
        *SHORT,
        "--teacher",
        trained("classify"),
        "--cache-dir",
        tmp_path / "cache",
    ]
    for precision in ("auto", "float32"):
        assert "The teacher" in cli(*command, "--precision", precision, "--output", tmp_path / precision).err
    assert record_of(tmp_path / "auto")["data_fingerprint"] != record_of(tmp_path / "float32")["data_fingerprint"]
    back_to_step(tmp_path / "auto", 1)
    shutil.rmtree(tmp_path / "cache")
    processor("avx2")
    assert "Resuming after step 1." in cli(*command, "--output", tmp_path / "auto").err
