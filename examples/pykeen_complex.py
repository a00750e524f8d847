"""PyKEEN's ComplEx and its own training loop, with Adam and with `lazify`.

    pip install pykeen
    python -m examples.pykeen_complex WN18RR.tar.gz

WN18RR is by Dettmers et al. (2018), from Princeton University's WordNet 3.0. Get the archive from
https://github.com/TimDettmers/ConvE.
"""

import argparse
import pathlib
import time

import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import ComplEx
from pykeen.training import SLCWATrainingLoop
from pykeen.triples import CoreTriplesFactory

from dualadam.torch import lazify
from examples.link_prediction import triples


def run(name: str, splits: dict[str, CoreTriplesFactory], epochs: int) -> tuple[str, object]:
    model = ComplEx(
        triples_factory=splits["train"],
        embedding_dim=200,
        entity_initializer="xavier_normal",
        regularizer=None,
        loss="crossentropy",
        random_seed=0,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if name == "lazify":
        optimizer = lazify(optimizer)  # the one line
    loop = SLCWATrainingLoop(
        model=model,
        triples_factory=splits["train"],
        optimizer=optimizer,
        negative_sampler_kwargs={"num_negs_per_pos": 4},
    )
    start = time.perf_counter()
    losses = loop.train(splits["train"], num_epochs=epochs, batch_size=256, use_tqdm_batch=False)
    seconds = time.perf_counter() - start

    known = [splits[split].mapped_triples for split in ("train", "valid")]
    ranks = RankBasedEvaluator().evaluate(
        model, splits["test"].mapped_triples, batch_size=16, additional_filter_triples=known
    )
    line = f"{name:<8}{losses[-1]:>9.5f}{ranks.get_metric('mrr'):>10.4f}{seconds:>9.1f}"
    return line, loop.optimizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "data",
        type=pathlib.Path,
        help="a folder or tar file with train.txt, valid.txt and test.txt",
    )
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    try:
        ids, entities, relations = triples.read(arguments.data)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    splits = {  # without the reversed triples that `read` adds
        name: CoreTriplesFactory.create(torch.tensor(x[::2] // [1, 2, 1]), entities, relations // 2)
        for name, x in ids.items()
    }
    (stock, _), (lazy, optimizer) = (run(x, splits, arguments.epochs) for x in ("Adam", "lazify"))
    print(f"\n{'':<8}last loss  test MRR  seconds", stock, lazy, "", optimizer.report(), sep="\n")


if __name__ == "__main__":
    main()
