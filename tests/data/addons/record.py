"""Records a run of the real TensorFlow Addons LazyAdam, and a checkpoint from its middle.

Addons needs an environment of its own:

    pip install tensorflow-addons==0.23.0 tensorflow-cpu==2.15.1
    python tests/data/addons/record.py
"""

import json
import pathlib

import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa

HERE = pathlib.Path(__file__).parent
STEPS, ROWS, WIDTH, IDS = 100, 30, 3, 8

random = np.random.default_rng(0)
initial = random.normal(0, 0.02, (ROWS, WIDTH)).astype("float32")
ids = (27 * random.random((STEPS, IDS)) ** 2).astype("int64")
values = random.normal(0.3, 1, (STEPS, IDS, WIDTH)) * 10.0 ** -(2 * (ids[..., None] % 5))
values = values.astype("float32")

model = tf.keras.Sequential([tf.keras.layers.Embedding(ROWS, WIDTH, weights=[initial])])
(table,) = model.trainable_variables
optimizer = tfa.optimizers.LazyAdam(2.0**-7, beta_1=0.875, beta_2=1 - 2.0**-8, epsilon=1e-6)
for step in range(STEPS):
    if step == STEPS // 2:
        tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(HERE / "halfway"))
    optimizer.apply_gradients([(tf.IndexedSlices(tf.constant(values[step]), ids[step]), table)])

np.savez_compressed(HERE / "trace.npz", initial=initial, ids=ids, values=values, final=table)
(HERE / "config.json").write_text(json.dumps(optimizer.get_config(), default=float) + "\n")
