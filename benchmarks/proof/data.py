"""The files that each project needs besides its own. Synthetic ids follow Zipf's law."""

import json
import re
import shutil
import subprocess
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:  # The timed runs import this file, so it must be quick to import.
    import pandas

Ids = npt.NDArray[np.int64]
CRITEO_ROWS = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
_CALLERS = Path(__file__).parent / "callers"
_NEGATIVES = 99  # against which a held-out item is ranked


def zipf(rows: int, count: int, seed: int) -> Ids:
    """The last row always occurs, since scripts size their tables by the largest id."""
    random = np.random.default_rng(seed)
    weights = 1 / np.arange(10, rows + 10)
    ids = random.permutation(rows)[random.choice(rows, count, p=weights / weights.sum())]
    ids[0] = rows - 1
    return ids


def _ratings(users: int, items: int, count: int) -> "pandas.DataFrame":
    import pandas

    user = zipf(users, count, seed=0)
    item = zipf(items, count, seed=1)
    rating = 1 + (user % 3 + item % 3)  # so that there is something to learn
    return pandas.DataFrame({"user": user, "item": item, "rating": rating, "time": range(count)})


def _movielens_100k() -> "pandas.DataFrame":
    return _ratings(943, 1682, 100_000)


def _text(ids: Ids, words_a_line: int) -> str:
    lines = ids[: len(ids) - len(ids) % words_a_line].reshape(-1, words_a_line)
    return "".join(" ".join(f"w{word}" for word in line) + "\n" for line in lines)


def nothing(_: Path) -> None:
    """The repository has all that the script needs."""


def for_pytorch_fm(root: Path) -> None:
    """MovieLens-20M's users and items, with a twentieth of its ratings."""
    ratings = _ratings(138_493, 131_262, 1_000_000)
    ratings[["user", "item"]] += 1
    ratings["rating"] = ratings["rating"].astype(float)  # as in the real file
    ratings.to_csv(root / "ratings.csv", index=False)


def for_pytorch_fm_on_criteo(root: Path) -> None:
    """A million of Criteo's 46 million samples, as the script's cache holds them.

    The script drops rare values, which leaves about a million. A cap on each field gives as many.
    """
    import lmdb

    heights = [100] * 13 + [min(rows, 135_000) for rows in CRITEO_ROWS]
    fields = [zipf(height, 1_000_000, seed) for seed, height in enumerate(heights)]
    clicks = (fields[0] % 2) & (fields[15] % 2)  # so that there is something to learn
    samples = np.stack([clicks, *fields], axis=1).astype(np.uint32)
    with lmdb.open(str(root / ".criteo"), map_size=2**29) as cache, cache.begin(write=True) as rows:
        for number, sample in enumerate(samples):
            rows.put(number.to_bytes(4, "big"), sample.tobytes())
        rows.put(b"field_dims", np.array(heights, np.uint32).tobytes())


def for_spotlight(root: Path) -> None:
    """The README's example becomes a script, which also prints the score that it computes."""
    import h5py

    folder = root / "spotlight_data/movielens/v0.2.0"
    folder.mkdir(parents=True)
    names = "user_id", "item_id", "rating", "timestamp"
    with h5py.File(folder / "movielens_movielens_100K.hdf5", "w") as file:
        for name, (_, column) in zip(names, _movielens_100k().items(), strict=True):
            file[name] = column.to_numpy(np.int32)
    blocks = re.findall(r"code-block:: python\n((?:\n| .*\n)+)", (root / "readme.rst").read_text())
    example = next(block for block in blocks if "ImplicitFactorizationModel" in block)
    script = textwrap.dedent(example) + 'print("MRR", mrr.mean())\n'
    (root / "readme_example.py").write_text(script)


def for_ncf(root: Path) -> None:
    """MovieLens-1M's users and items, with a tenth of its ratings."""
    _write_for_ncf(root, users=6040, items=3706, count=100_000)


def for_ncf_on_pinterest(root: Path) -> None:
    """Pinterest-20's users and items, with a tenth of its pins."""
    _write_for_ncf(root, users=55_187, items=9916, count=150_000)


def _write_for_ncf(root: Path, users: int, items: int, count: int) -> None:
    _ratings(users, items, count).to_csv(root / "train", sep="\t", index=False, header=False)
    negatives = np.random.default_rng(2).integers(items, size=(users, _NEGATIVES))
    with (root / "negatives").open("w") as file:
        for user, item in enumerate(zipf(items, users, seed=1)):
            print(f"({user},{item})", *negatives[user], sep="\t", file=file)


def for_openke(root: Path) -> None:
    """Builds its sampler, and keeps the first 100 of FB15K237's test triples."""
    subprocess.run(["sh", "make.sh"], cwd=root / "openke", check=True, capture_output=True)
    (root / "checkpoint").mkdir(exist_ok=True)
    tests = root / "benchmarks/FB15K237/test2id.txt"
    _, *triples = tests.read_text().splitlines(keepends=True)
    tests.write_text("".join(["100\n", *triples[:100]]))


def for_fastai(root: Path) -> None:
    shutil.copy(_CALLERS / "collaborative_filtering.py", root)
    _movielens_100k().to_csv(root / "ratings.csv", index=False)


def for_pykeen(root: Path) -> None:
    """Keeps the first 200 of WN18RR's test triples."""
    shutil.copy(_CALLERS / "transe_pipeline.py", root)
    tests = root / "data/wn18rr/test.txt"
    tests.write_text("".join(tests.read_text().splitlines(keepends=True)[:200]))


def for_word2vec(root: Path) -> None:
    """The notebook's cells become a script. Its text has as many words as the real one."""
    cells = json.loads((root / "docs/tutorials/word2vec.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    (root / "word2vec.py").write_text(re.sub("(?m)^%.*", "", code))
    folder = root / ".keras/datasets"
    folder.mkdir(parents=True)
    (folder / "shakespeare.txt").write_text(_text(zipf(12_848, 202_651, seed=0), words_a_line=6))


def for_rechorus(root: Path) -> None:
    """The real training set, and one synthetic item for each user to validate and to test on."""
    import pandas

    folder = root / "data/Grocery_and_Gourmet_Food"
    train = pandas.read_csv(folder / "train.csv", sep="\t")
    for seed, name in enumerate(("dev", "test")):
        held_out = train.groupby("user_id", as_index=False).last()
        held_out["item_id"] = train["item_id"].sample(len(held_out), random_state=seed).to_numpy()
        shape = len(held_out), _NEGATIVES
        negatives = np.random.default_rng(seed).integers(1, train["item_id"].max(), shape)
        held_out["neg_items"] = negatives.tolist()
        held_out.to_csv(folder / f"{name}.csv", sep="\t", index=False)


def for_language_model(root: Path) -> None:
    """WikiText-2's vocabulary, with a fiftieth of its text."""
    words = 33_278
    folder = root / "word_language_model/data/wikitext-2"
    for seed, (name, count) in enumerate({"train": 41_800, "valid": 4400, "test": 4900}.items()):
        ids = zipf(words, count, seed)
        if name == "train":  # The script takes its vocabulary from the text.
            ids[:words] = np.arange(words)
            np.random.default_rng(0).shuffle(ids)
        (folder / f"{name}.txt").write_text(_text(ids, words_a_line=100))
