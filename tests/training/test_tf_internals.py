"""Each private name of TensorFlow, Keras and TensorBoard that tfbert uses still does what tfbert needs of it."""

import runpy

import keras
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework.config import is_op_determinism_enabled

from tfbert import tf_internals


def test_tensorflow_is_patched_only_once_a_function_is_compiled_and_its_traces_get_names_that_recur(monkeypatch):
    usual = concrete_function._inference_name
    monkeypatch.setattr(concrete_function, "_inference_name", usual)  # So that it is restored.
    imported_anew = runpy.run_path(tf_internals.__file__)
    assert concrete_function._inference_name is usual

    double = imported_anew["compiled"](lambda x: 2 * x, "two-fold sum")
    names = [double.get_concrete_function(tf.TensorSpec([size])).name for size in (1, 2)]
    assert names == [b"__inference_tfbert_two_fold_sum_0", b"__inference_tfbert_two_fold_sum_1"]


def test_a_trace_knows_whether_it_will_be_compiled_and_a_barrier_changes_no_value():
    seen = []

    def double(x):
        seen.append(tf_internals.in_xla())
        return 2 * (tf_internals.barrier(x)[0] if seen[-1] else x)

    ways = double, tf.function(double, autograph=False), tf_internals.compiled(double)
    assert [float(way(tf.constant(3.0))) for way in ways] == [6, 6, 6]
    assert seen == [False, False, True]


def test_determinism_is_switched_both_ways_and_back():
    with tf_internals.deterministic_ops():
        with tf_internals.deterministic_ops(False):
            assert not is_op_determinism_enabled()
        assert is_op_determinism_enabled()
    assert not is_op_determinism_enabled()


def test_layers_are_found_at_any_depth():
    dense = keras.layers.Dense(1)
    inner = keras.Sequential([dense])
    outer = keras.Sequential([inner])
    assert set(tf_internals.all_layers(outer)) == {outer, inner, dense}


def test_tensorflow_reads_the_records(tmp_path):
    with (tmp_path / "records").open("wb") as file:
        tf_internals.record_writer(file).write(b"an event")
    assert list(tf.data.TFRecordDataset(str(tmp_path / "records")).as_numpy_iterator()) == [b"an event"]


def test_a_saved_model_gives_its_graph(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(1.0)
    tf.saved_model.save(module, str(tmp_path))
    graph = tf_internals.saved_graph((tmp_path / "saved_model.pb").read_bytes())
    assert "VarHandleOp" in {node.op for node in graph.node}
