"""The examples on real models, at a small size: both optimizers print the same quality."""

import numpy as np
import pytest

from tests.conftest import run_python

pytestmark = pytest.mark.stacks


def assert_same_quality(names, example, *arguments):
    output = run_python("-m", f"examples.{example}", *arguments).stdout
    lines = {words[0]: words[1:-1] for words in map(str.split, output.splitlines()) if words}
    stock, ours = (np.array(lines[name], float) for name in names)  # all but the time
    np.testing.assert_allclose(ours, stock, rtol=1e-4, atol=1e-3)
    return output


def test_fine_tuning(tmp_path):
    import tokenizers
    import transformers

    from examples.fine_tune_minilm import read_pairs

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["?"])
    tokenizer.train_from_iterator(map(" ".join, read_pairs()), trainer)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="?")
    sizes = {"hidden_size": 48, "intermediate_size": 8, "num_hidden_layers": 1}
    for part in (
        wrapped,
        transformers.BertModel(transformers.BertConfig(vocab_size=50_000, **sizes)),
    ):
        part.save_pretrained(tmp_path)
    options = "--model", tmp_path, "--steps", 7
    output = assert_same_quality(("AdamW", "lazify"), "fine_tune_minilm", *options)
    assert "(50000, 48)) 7 0 0" in " ".join(output.split())


def test_pykeen(tmp_path):
    for seed, (name, count) in enumerate({"train": 12_800, "valid": 9, "test": 9}.items()):
        triples = np.random.default_rng(seed).integers([10**6, 3, 10**6], size=(count, 3))
        np.savetxt(tmp_path / f"{name}.txt", triples, "%d", "\t")
    output = assert_same_quality(("Adam", "lazify"), "pykeen_complex", tmp_path, "--epochs", 1)
    assert ", 400)) 50 0 0" in " ".join(output.split())


def test_recommenders():
    output = assert_same_quality(("Addons", "dualadam"), "recommenders_from_addons", "--epochs", 1)
    assert "(1000000, 64)  lazy" in output
