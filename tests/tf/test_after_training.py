"""After `fit`, a model can be frozen, quantized and exported as with a stock optimizer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dualadam.tf import LazyAdam, lazify
from tests.data.saved.record_changed import CHANGES, IDS
from tests.tf.helpers import assert_same, data, fit, model
from tests.tf.test_lazify import KERAS_2

pytestmark = [pytest.mark.usefixtures("any_keras_size"), pytest.mark.slow]
SIGNATURE = tf.TensorSpec([10, 4], tf.int32)


@pytest.fixture(params=["lazified", "catch-up", "plain"])
def trained(request):
    ours = LazyAdam(0.05, catch_up=request.param == "catch-up")
    made = model(lazify(keras.optimizers.AdamW(0.05)) if request.param == "lazified" else ours)
    fit(made, validation_data=data(seed=1))
    return made


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_saves_and_loads(change, trained, tmp_path):
    (made := change(trained)).save(path := tmp_path / "model.keras")
    for compile in (True, False):
        assert_same([keras.saving.load_model(path, compile=compile)(IDS)], [made(IDS)])


def served(folder):
    loaded = tf.saved_model.load(folder)
    (signature, *_) = loaded.signatures.values()
    assert len(signature.captured_inputs) <= 3  # the model's variables, and none of the optimizer's
    (name,) = signature.structured_input_signature[1]
    (result,) = signature(**{name: tf.constant(IDS)}).values()
    return result


def lite(converter):
    interpreter = tf.lite.Interpreter(model_content=converter.convert())
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(source["index"], IDS.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(source["index"], IDS)
    interpreter.invoke()
    return interpreter.get_tensor(result["index"])


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
def test_every_way_to_export(trained, tmp_path):
    expected = trained(IDS)
    archive = keras.export.ExportArchive()
    archive.track(trained)
    archive.add_endpoint("serve", trained.call, [SIGNATURE])
    archive.write_out(str(tmp_path / "archive"), verbose=False)
    np.testing.assert_allclose(served(tmp_path / "archive"), expected, atol=1e-6)

    converter = tf.lite.TFLiteConverter.from_keras_model(trained)
    np.testing.assert_allclose(lite(converter), expected, atol=1e-6)

    tower = keras.Model(trained.inputs[0], trained.layers[0].output)
    serve = tf.function(tower.call).get_concrete_function(SIGNATURE)
    tf.saved_model.save(tower, tmp_path / "tower", serve)
    assert_same([served(tmp_path / "tower")], [trained.get_weights()[0][IDS]])


def test_a_function_from_between_two_runs_of_fit_stays_right():
    ours, stock = (model(f(keras.optimizers.Adam(0.05))) for f in (lazify, lambda x: x))
    seen = []
    for made in (ours, stock):
        fit(made)
        (serve := tf.function(made.call))(IDS)
        watch = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs, serve=serve: seen.append(serve(IDS))
        )
        fit(made, seed=1, callbacks=[watch])
    np.testing.assert_allclose(*np.split(np.array(seen), 2), atol=1e-4)


def test_a_saved_model_of_keras_2(tmp_path):
    ours, stock = KERAS_2.pair()
    fit(ours), fit(stock)
    ours.save(str(tmp_path / "model"))
    np.testing.assert_allclose(served(tmp_path / "model"), stock(IDS), atol=1e-5)
