import keras
import pytest

from tfbert.optimizers import WarmupDecay


@pytest.mark.parametrize(
    ("warmup", "power", "expected"),
    [
        (2, 1, [4, 8, 8, 6, 4, 2, 0, 0]),
        (2, 2, [4, 8, 8, 4.5, 2, 0.5, 0, 0]),
        (2, 0, [4, 8, 8, 8, 8, 8, 8, 8]),
        (0, 1, [8, 20 / 3, 16 / 3, 4, 8 / 3, 4 / 3, 0, 0]),
        (6, 1, [4 / 3, 8 / 3, 4, 16 / 3, 20 / 3, 8, 0, 0]),
    ],
)
def test_rates_also_after_a_reload(warmup, power, expected):
    schedules = keras.optimizers.schedules
    schedule = schedules.deserialize(schedules.serialize(WarmupDecay(8.0, 6, warmup, power)))
    assert [float(schedule(step)) for step in range(8)] == pytest.approx(expected)


def test_it_holds_the_peak_exactly_and_then_decays():
    schedules = keras.optimizers.schedules
    schedule = schedules.deserialize(schedules.serialize(WarmupDecay(8.0, 9, 2, hold_steps=3)))
    assert [float(schedule(step)) for step in range(10)] == [4, 8, 8, 8, 8, 8, 6, 4, 2, 0]


def test_cosine_is_that_of_keras():
    schedules = keras.optimizers.schedules
    ours = schedules.deserialize(schedules.serialize(WarmupDecay(8.0, 50, 10, cosine=True)))
    theirs = schedules.CosineDecay(8.0, 40)
    for step in range(41):
        assert float(ours(10 + step)) == pytest.approx(float(theirs(step)), abs=2e-6)
    assert float(WarmupDecay(1.0, 10**6, cosine=True)(10**6 - 1)) > 0
