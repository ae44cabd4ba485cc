"""Dynamic loss scaling, which keeps small float16 gradients from vanishing."""

import keras
import tensorflow as tf

INITIAL_SCALE = 2.0**15
GROWTH_INTERVAL = 2000


class LossScale(keras.layers.Layer):
    """Halves after an overflow, and doubles after `GROWTH_INTERVAL` updates without one."""

    def __init__(self) -> None:
        super().__init__(name="loss_scale", dtype="float32")
        initial = keras.initializers.Constant(INITIAL_SCALE)
        self.scale = self.add_weight(shape=(), initializer=initial, trainable=False, name="scale")
        self.calm_steps = self.add_weight(shape=(), initializer="zeros", trainable=False, name="calm_steps")
        self.built = True

    def update(self, finite: tf.Tensor, counts: tf.Tensor | bool = True) -> None:
        calm_steps = tf.where(finite, self.calm_steps + tf.cast(counts, tf.float32), 0.0)
        grow = calm_steps >= GROWTH_INTERVAL
        factor = tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5)
        self.scale.assign(tf.maximum(self.scale * factor, 1.0))
        self.calm_steps.assign(tf.where(grow, 0.0, calm_steps))
