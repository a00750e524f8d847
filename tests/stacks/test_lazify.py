"""`lazify` inside other people's code: one changed line, and the stock optimizer's result."""

import numpy as np
import pytest
import torch

from dualadam.torch import lazify
from tests.stacks.test_torch import DATA, accelerate_run, lightning_run, transformers_run
from tests.support.tensors import counts, error

pytestmark = pytest.mark.stacks


def stock(optimizer):
    return optimizer


def assert_close(ours, expected, initial):
    for triple in zip(*(x.parameters() for x in (ours, expected, initial)), strict=True):
        assert error(*triple) <= 1e-5


class Net(torch.nn.Module):
    """The trainers' data has ids from 0 to 5. Spread out, they leave rows idle for a while."""

    def __init__(self, convert=stock):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = torch.nn.Embedding(200_000, 4), torch.nn.EmbeddingBag(200_000, 4)
        self.head, self.convert = torch.nn.Linear(4, 1), convert
        self.double()

    def forward(self, ids):
        ids = ids[:, 6:].cumsum(1) * 7
        return {"loss": (self.head(self.a(ids[:, -1]) + self.b(ids)) - 3).square().mean()}

    def optimizer(self):
        self.made = self.convert(torch.optim.AdamW(self.parameters(), 0.1, eps=1e-2))
        return self.made


@pytest.mark.parametrize("run", [lightning_run, transformers_run, accelerate_run])
def test_a_trainer_clips_accumulates_and_resumes(run, tmp_path):
    dense, lazy, resumed = Net(), Net(lazify), Net(lazify)
    run(dense, tmp_path / "dense", 2, False)
    run(lazy, tmp_path / "lazy", 2, False)
    assert counts(lazy.made, 0)[:2] == counts(lazy.made, 1)[:2] == (8, 0)
    assert_close(lazy, dense, Net())
    run(Net(lazify), tmp_path / "halves", 1, False)
    run(resumed, tmp_path / "halves", 2, True)
    assert_close(resumed, dense, Net())


def in_accelerates_wrapper(optimizer):
    import accelerate

    return accelerate.Accelerator(cpu=True).prepare(optimizer)


def in_lightnings_wrapper(optimizer):
    from lightning.fabric import Fabric

    return Fabric(accelerator="cpu").setup_optimizers(optimizer)


@pytest.mark.parametrize("wrap", [in_accelerates_wrapper, in_lightnings_wrapper])
def test_an_optimizer_that_is_wrapped_already(wrap):
    def run(convert):
        net = Net(lambda optimizer: convert(wrap(optimizer)))
        optimizer = net.optimizer()
        for example in DATA:
            net(example["ids"][None])["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        return net

    ours = run(lazify)
    assert counts(ours.made) == (len(DATA), 0, 0)
    assert_close(ours, run(stock), Net())


@pytest.mark.parametrize("name", ["ComplEx", "TransE"])
def test_pykeen(name, any_size):
    import pykeen.models
    from pykeen.training import SLCWATrainingLoop
    from pykeen.triples import CoreTriplesFactory

    ids = np.random.default_rng(0).integers([500, 3, 500], size=(160, 3))
    triples = CoreTriplesFactory.create(torch.tensor(ids), 500, 3)

    def run(convert, epochs=3):
        model = getattr(pykeen.models, name)(
            triples_factory=triples, embedding_dim=4, random_seed=0
        )
        optimizer = convert(torch.optim.Adam(model.double().parameters(), 0.01))
        loop = SLCWATrainingLoop(model=model, triples_factory=triples, optimizer=optimizer)
        if epochs:
            loop.train(triples, num_epochs=epochs, batch_size=16, use_tqdm=False)
        return model, loop.optimizer

    ours, optimizer = run(lazify)
    if name == "TransE":  # It normalises each row after each step, which is soon recorded.
        assert counts(optimizer)[0] >= 20
    else:
        assert counts(optimizer)[:2] == (30, 0)
    assert_close(ours, run(stock)[0], run(stock, 0)[0])


def test_sentence_transformers_static_embedding(any_size):
    import tokenizers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.models import StaticEmbedding

    words = {f"w{number}": number for number in range(600)}
    picks = np.random.default_rng(0).integers(600, size=(12, 8, 3))
    batches = [[" ".join(f"w{x}" for x in text) for text in batch] for batch in picks]

    def run(convert, batches):
        torch.manual_seed(0)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        model = SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=4)]).double()
        optimizer = convert(torch.optim.AdamW(model.parameters(), 0.1))
        for texts in batches:
            vectors = model(model.tokenize(texts))["sentence_embedding"]
            torch.nn.functional.cross_entropy(
                vectors[:4] @ vectors[4:].T, torch.arange(4)
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    (ours, optimizer), (expected, _) = run(lazify, batches), run(stock, batches)
    np.testing.assert_allclose(ours.encode(batches[0]), expected.encode(batches[0]), atol=1e-6)
    assert counts(optimizer)[:2] == (12, 0)
    assert_close(ours, expected, run(stock, [])[0])


@pytest.mark.parametrize("tied", [False, True])
def test_gemma_in_the_trainer(tied, tmp_path, any_size):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.GemmaConfig(vocab_size=400, tie_word_embeddings=tied, **sizes, **heads)
    tokens = torch.randint(400, (24, 6), generator=torch.Generator().manual_seed(0))

    def run(convert, train=True):
        torch.manual_seed(0)
        model = transformers.GemmaForCausalLM(config).double()
        # Gemma's norms and loss round to float32, which a tiny epsilon would magnify.
        optimizer = convert(torch.optim.AdamW(model.named_parameters(), 0.01, eps=1e-3))
        arguments = transformers.TrainingArguments(
            tmp_path, num_train_epochs=1, per_device_train_batch_size=2, use_cpu=True, report_to=[]
        )
        data = [{"input_ids": x, "labels": x} for x in tokens]
        if train:
            transformers.Trainer(
                model, arguments, train_dataset=data, optimizers=(optimizer, None)
            ).train()
        return model, optimizer

    if tied:
        with pytest.warns(UserWarning, match="visits all.*embed_tokens.*`linear`"):
            ours, optimizer = run(lazify)
    else:
        ours, optimizer = run(lazify)
    assert counts(optimizer)[:2] == ((0, 12) if tied else (12, 0))
    saved = transformers.GemmaForCausalLM.from_pretrained(
        tmp_path / "checkpoint-12", dtype=torch.float64
    )
    expected, initial = run(stock)[0], run(stock, train=False)[0]
    assert_close(ours, expected, initial)
    assert_close(saved, expected, initial)
