"""The training step in Keras."""

import keras
import numpy as np
import tensorflow as tf

from dualadam.tf import LazyAdam
from examples.link_prediction.complex_model import BATCH, NEGATIVES, loss


class Trainer:
    def __init__(self, name: str, weights: list[np.ndarray]) -> None:
        self.tables = [keras.layers.Embedding(*x.shape, weights=[x]) for x in weights]
        self.optimizer = LazyAdam(epsilon=1e-8)
        self.optimizer.build([table.embeddings for table in self.tables])

    def step(self, entity_ids: np.ndarray, relation_ids: np.ndarray, lr: float) -> None:
        self.optimizer.learning_rate = lr
        self.traced_step(entity_ids, relation_ids)

    @tf.function
    def traced_step(self, entity_ids: tf.Tensor, relation_ids: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            entities = tf.split(self.tables[0](entity_ids), [BATCH, BATCH, NEGATIVES])
            value = loss(keras.ops, *entities, self.tables[1](relation_ids))
        self.optimizer.apply(tape.gradient(value, [table.embeddings for table in self.tables]))

    def weights(self) -> list[np.ndarray]:
        return [table.embeddings.numpy() for table in self.tables]
