"""DeepCTR's DeepFM, on Keras 2. By default, it has an L2 regularizer on every table."""

import os
import sys
import types

os.environ["TF_USE_LEGACY_KERAS"] = "1"
# Importing the library would otherwise ask the network for its latest version.
sys.modules["deepctr.utils"] = types.SimpleNamespace(check_version=lambda version: None)

import tensorflow as tf
from deepctr.feature_column import SparseFeat
from deepctr.models import DeepFM

from examples.libraries.keras_common import Experiment

BATCH = 256
run = Experiment(tf.keras)
heights, columns, labels = run.clicks(BATCH * run.steps)
features = [SparseFeat(name, height, embedding_dim=16) for name, height in heights.items()]
model = DeepFM(features, features, dnn_activation=run.options.activation)
model.compile("adam", "binary_crossentropy")
run.fit(model, columns, labels, BATCH)
