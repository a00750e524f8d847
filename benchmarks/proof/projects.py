"""The projects: where each one comes from, how it is started, and what it needs to run here."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from benchmarks.proof import data, shims


@dataclasses.dataclass(frozen=True)
class Project:
    title: str
    repository: str  # on GitHub. For a library that pip installs, that of its data, if any
    commit: str
    command: str  # the script and its arguments, from `folder`
    prepare: Callable[[Path], None]  # adds the data to a copy of the repository
    result: str  # The last match of this pattern in the output is the script's own measure.
    adapt: Callable[[], shims.Globals | None] = lambda: None  # runs just before the script
    folder: str = "."  # from which it is started
    in_keras: bool = False
    can_fuse: bool = True  # whether its optimizer runs with `fused=True`
    trial_steps: int = 40
    is_chosen_for_size: bool = False  # Then it does not count for the range and the median.


_KNOWLEDGE_GRAPHS = (
    "DeepGraphLearning/KnowledgeGraphEmbedding",
    "2e440e0f9c687314d5ff67ead68ce985dc446e3a",
)
# The model of the repository's script for Criteo's Kaggle set, with at most a million rows a table.
_DLRM = (
    "--arch-sparse-feature-size=16 --arch-mlp-bot=13-512-256-64-16 --arch-mlp-top=512-256-1 "
    "--loss-function=bce --round-targets=True --learning-rate=0.1 --mini-batch-size=128 "
    "--num-batches=150 --num-indices-per-lookup=1 --arch-embedding-size="
    + "-".join(str(min(rows, 1_000_000)) for rows in data.CRITEO_ROWS)
)

PROJECTS = {
    "pytorch-fm": Project(
        "pytorch-fm, AutoInt",
        "rixwew/pytorch-fm",
        "f74ad19771eda104e99874d19dc892e988ec53fa",
        "examples/main.py --dataset_name movielens20M --dataset_path ratings.csv "
        "--epoch 1 --device cpu --save_dir .",
        data.for_pytorch_fm,
        r"test auc: (\S+)",
    ),
    "spotlight": Project(
        "Spotlight, implicit factorization",
        "maciejkula/spotlight",
        "75f4c8c55090771b52b88ef1a00f75bb39f9f2a9",
        "readme_example.py",
        data.for_spotlight,
        r"MRR (\S+)",
    ),
    "NCF": Project(
        "guoyang9's NCF",
        "guoyang9/NCF",
        "89ff06ffcd2bca6bb773b54925265c208a28d318",
        "main.py --epochs 1",
        data.for_ncf,
        r"NDCG = (\S+)",
        shims.for_ncf,
    ),
    "BPR-pytorch": Project(
        "guoyang9's BPR",
        "guoyang9/BPR-pytorch",
        "a21fbcde6ab85f5215fe0db9bdb9471116e1a667",
        "main.py --epochs 1",
        data.for_ncf,
        r"NDCG = (\S+)",
        shims.for_ncf,
    ),
    "dlrm": Project(
        "DLRM",
        "facebookresearch/dlrm",
        "090956ee2319ddd349a42232958aefccfe3f7b0a",
        f"dlrm_s_pytorch.py {_DLRM}",
        data.nothing,
        r"loss ([\d.]+)",
        can_fuse=False,
        trial_steps=20,
    ),
    "OpenKE": Project(
        "OpenKE, TransE",
        "thunlp/OpenKE",
        "64c4ec8157abfc39112772e9825a349091da45f1",
        "examples/train_transe_FB15K237.py",
        data.for_openke,
        r"loss: ([\d.]+)",
        shims.for_openke,
        trial_steps=12,
    ),
    "fastai": Project(
        "fastai, collaborative filtering",
        "",
        "",
        "collaborative_filtering.py",
        data.for_fastai,
        r"validation loss (\S+)",
        can_fuse=False,
    ),
    "pykeen": Project(
        "PyKEEN, TransE",
        *_KNOWLEDGE_GRAPHS,
        "transe_pipeline.py",
        data.for_pykeen,
        r"mean rank (\S+)",
    ),
    "node2vec": Project(
        "PyG, Node2Vec",
        "pyg-team/pytorch_geometric",
        "5c6461b2305ad068a6d61165b3c55852a11aaa41",
        "node2vec.py",
        data.nothing,
        r"Loss: ([\d.]+)",
        shims.for_node2vec,
        folder="examples",
        can_fuse=False,
        trial_steps=12,
    ),
    "word2vec": Project(
        "TensorFlow's word2vec tutorial",
        "tensorflow/text",
        "17c38bf014810b80abbb7c13ff1c2ac3cd9f710f",
        "word2vec.py",
        data.for_word2vec,
        r"loss: ([\d.]+)",
        in_keras=True,
        can_fuse=False,
    ),
    "SASRec": Project(
        "SASRec.pytorch",
        "pmixer/SASRec.pytorch",
        "fde8a9c08febc2c898dc269b1d98ab762c50d2be",
        "main.py --dataset=wikipedia --train_dir=default --num_epochs=1 --device=cpu",
        data.nothing,
        r"iteration \d+: (\S+)",
        folder="python",
        trial_steps=12,
    ),
    "ReChorus": Project(
        "ReChorus, BPRMF",
        "THUwangcy/ReChorus",
        "e58d752558634d42be60de561d6f74df748583cc",
        "main.py --model_name BPRMF --emb_size 64 --lr 1e-3 --l2 1e-6 --path ../data/ --epoch 3",
        data.for_rechorus,
        r"loss=([\d.]+)",
        folder="src",
    ),
    "KnowledgeGraphEmbedding": Project(
        "KnowledgeGraphEmbedding, TransE",
        *_KNOWLEDGE_GRAPHS,
        "codes/run.py --do_train --data_path data/wn18rr --save_path saved --max_steps 16 "
        "--log_steps 5",
        data.nothing,
        r"average loss at step \d+: (\S+)",
        trial_steps=5,
    ),
    "word_language_model": Project(
        "PyTorch's word language model",
        "pytorch/examples",
        "77f55b912142e11fcfdf5b530231fb9c52f181e8",
        "main.py --epochs 1",
        data.for_language_model,
        r"test loss +(\S+)",
        folder="word_language_model",
        can_fuse=False,
        trial_steps=12,
    ),
}
# Two of those scripts again, each on a larger set that it is written for.
PROJECTS["pytorch-fm-criteo"] = dataclasses.replace(
    PROJECTS["pytorch-fm"],
    title="pytorch-fm, FM on Criteo",
    command="examples/main.py --model_name fm --epoch 1 --device cpu --save_dir .",
    prepare=data.for_pytorch_fm_on_criteo,
    is_chosen_for_size=True,
)
PROJECTS["NCF-pinterest"] = dataclasses.replace(
    PROJECTS["NCF"],
    title="guoyang9's NCF on Pinterest",
    prepare=data.for_ncf_on_pinterest,
    is_chosen_for_size=True,
)
