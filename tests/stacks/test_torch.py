"""Real trainers, with clipping, accumulation and resuming, against the same run made dense."""

import pytest
import torch

from dualadam.torch import LazyAdagrad, LazyAdam, enable_sparse_clipping
from tests.support.cases import TOLERANCE
from tests.support.tensors import assert_same, error

pytestmark = pytest.mark.stacks
EPS, LR, CLIP = 1e-2, 0.1, 0.5  # with a small epsilon, Adam would hide a wrong clipping factor


@pytest.fixture(autouse=True)
def _sparse_clipping():
    enable_sparse_clipping()


class Net(torch.nn.Module):
    def __init__(self, lazy):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = (torch.nn.Embedding(6, 4, sparse=lazy) for _ in range(2))
        self.head, self.lazy = torch.nn.Linear(4, 1), lazy

    def forward(self, ids):
        return {"loss": (self.head(self.a(ids) + self.b(ids.flip(1))) - 3).square().mean()}

    def optimizer(self):
        if self.lazy:
            return LazyAdam(self.parameters(), LR, eps=EPS, eps_mode="torch")
        return torch.optim.Adam(self.parameters(), LR, eps=EPS)


# Every example lists every row, some several times, so lazy and dense Adam must agree.
_REPEATS = torch.randint(6, (16, 5), generator=torch.Generator().manual_seed(0))
DATA = [{"ids": torch.cat([torch.arange(6), repeats])} for repeats in _REPEATS]


def lightning_run(net, folder, epochs, resume):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            return net.optimizer()

    module = Module()
    module.net = net
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        gradient_clip_val=CLIP,
        accumulate_grad_batches=2,
        barebones=True,
    )
    loader = torch.utils.data.DataLoader(DATA, 2)
    trainer.fit(module, loader, ckpt_path=folder / "last.ckpt" if resume else None)
    trainer.save_checkpoint(folder / "last.ckpt")


def transformers_run(net, folder, epochs, resume):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=epochs,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=CLIP,
        lr_scheduler_type="constant",
        save_strategy="epoch",
        logging_steps=1,
        use_cpu=True,
        report_to=[],
    )
    optimizers = net.optimizer(), None
    trainer = transformers.Trainer(net, arguments, train_dataset=DATA, optimizers=optimizers)
    trainer.train(resume_from_checkpoint=resume)


def accelerate_run(net, folder, epochs, resume):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = torch.utils.data.DataLoader(DATA, 2)
    model, optimizer, loader = accelerator.prepare(net, net.optimizer(), loader)
    if resume:
        accelerator.load_state(folder)
    for _ in range(epochs - resume):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
    accelerator.save_state(folder)


@pytest.mark.parametrize("run", [lightning_run, transformers_run, accelerate_run])
def test_trainer(run, tmp_path):
    dense, lazy, resumed, initial = Net(False), Net(True), Net(True), Net(True)
    run(dense, tmp_path / "dense", 2, False)
    run(lazy, tmp_path / "lazy", 2, False)
    for triple in zip(*(net.parameters() for net in (lazy, dense, initial)), strict=True):
        assert error(*triple) <= TOLERANCE
    run(Net(True), tmp_path / "halves", 1, False)
    run(resumed, tmp_path / "halves", 2, True)
    assert_same(resumed.state_dict(), lazy.state_dict())


def test_pyg_random_walk_embeddings(tmp_path):
    """MetaPath2Vec trains as Node2Vec does, and samples its walks without a compiled extension."""
    from torch_geometric.nn import MetaPath2Vec

    ring = torch.stack([torch.arange(12), torch.arange(12).roll(1)])
    link = "node", "to", "node"

    def start(make, sparse):
        torch.manual_seed(0)
        edges = {link: torch.cat([ring, ring.flip(0)], 1)}
        model = MetaPath2Vec(edges, 4, [link], 6, 3, walks_per_node=2, sparse=sparse)
        return model, make(model.parameters(), LR, eps=EPS)

    def train(model, optimizer, epochs):
        for epoch in epochs:
            torch.manual_seed(epoch)
            for walks in model.loader(batch_size=12):
                optimizer.zero_grad()
                model.loss(*walks).backward()
                optimizer.step()
        return model.embedding.weight

    def lazy(*arguments, **options):
        return LazyAdam(*arguments, eps_mode="torch", **options)

    first, second = start(lazy, True), start(lazy, True)
    train(*first, range(4))
    torch.save([part.state_dict() for part in first], tmp_path / "saved.pt")
    for part, saved in zip(second, torch.load(tmp_path / "saved.pt"), strict=True):
        part.load_state_dict(saved)
    expected = train(*start(torch.optim.Adam, False), range(8))
    initial = start(lazy, True)[0].embedding.weight
    assert error(train(*second, range(4, 8)), expected, initial) <= TOLERANCE


@pytest.mark.parametrize("rowwise", [False, True])
def test_adagrad_equals_fbgemms(rowwise):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    theirs = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(50, 8, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD if rowwise else tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
    )
    (expected,) = theirs.split_embedding_weights()
    initial, offsets = expected.clone(), torch.arange(0, 25, 3)
    ours = torch.nn.EmbeddingBag.from_pretrained(
        initial.clone(), freeze=False, mode="sum", sparse=True, include_last_offset=True
    )
    optimizer = LazyAdagrad(ours.parameters(), LR, eps=EPS, rowwise=rowwise)
    torch.manual_seed(0)
    for ids, target in zip(torch.randint(45, (30, 24)), torch.randn(30, 8, 8), strict=True):
        optimizer.zero_grad()
        for lookup in (ours, theirs):
            (lookup(ids, offsets) - target).square().sum().backward()
        optimizer.step()
    assert error(ours.weight, expected, initial) <= TOLERANCE
