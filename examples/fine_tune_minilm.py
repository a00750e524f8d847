"""Fine-tune a multilingual sentence encoder, whose 250,037 x 384 table is most of its weights.

    pip install transformers tqdm
    python -m examples.fine_tune_minilm

The model learns to match a passage of Python's bundled documentation with the one that follows it.
It is trained three times, a step of each in turn: as it is, with `lazify`, and with its table
frozen, which is the fastest that any optimizer could make it.
"""

import argparse
import random
import statistics
import time
from pydoc_data.topics import topics

import torch
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

from dualadam.torch import lazify

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PAIRS, WORDS, TOKENS, HELD_OUT = 4, 16, 24, 200


def read_pairs() -> list[tuple[str, str]]:
    words = [word for text in topics.values() for word in text.split() if word[0].isalpha()]
    passages = [" ".join(words[i : i + WORDS]) for i in range(0, len(words), WORDS)]
    pairs = list(dict.fromkeys(zip(passages[::2], passages[1::2], strict=False)))
    return random.Random(0).sample(pairs, len(pairs))


class Run:
    def __init__(self, name: str, model: str) -> None:
        self.model, self.tokenizer = (
            AutoModel.from_pretrained(model),
            AutoTokenizer.from_pretrained(model),
        )
        self.model.train().get_input_embeddings().requires_grad_(name != "frozen table")
        self.optimizer = torch.optim.AdamW(self.model.named_parameters(), lr=2e-5, fused=True)
        if name == "lazify":
            self.optimizer = lazify(self.optimizer)  # the one line
        self.name, self.losses, self.seconds = name, [], []

    def scores(self, pairs: list[tuple[str, str]]) -> torch.Tensor:
        texts = [text for pair in pairs for text in pair]
        batch = self.tokenizer(
            texts, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt"
        )
        states = self.model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        vectors = torch.nn.functional.normalize(states.sum(1))
        return 20 * vectors[::2] @ vectors[1::2].T

    def step(self, pairs: list[tuple[str, str]]) -> None:
        torch.manual_seed(len(self.losses))  # the same dropout in every run
        start = time.perf_counter()
        loss = torch.nn.functional.cross_entropy(self.scores(pairs), torch.arange(len(pairs)))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())

    @torch.no_grad()
    def evaluate(self, pairs: list[tuple[str, str]]) -> str:
        self.model.eval()
        scores, right = self.scores(pairs), torch.arange(len(pairs))
        self.model.train()
        loss, found = torch.nn.functional.cross_entropy(scores, right), scores.argmax(1) == right
        return f"{loss:>13.4f}{found.float().mean():>10.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder"
    )
    arguments, pairs = parser.parse_args(), read_pairs()
    held_out, training = pairs[:HELD_OUT], pairs[HELD_OUT:]
    runs = stock, lazy, _ = [Run(x, arguments.model) for x in ("AdamW", "lazify", "frozen table")]
    before = stock.evaluate(held_out)

    for step in tqdm(range(arguments.steps), unit="step"):
        batch = random.Random(step).sample(training, PAIRS)
        for run in runs:
            run.step(batch)

    print(f"\n{'':<14}held-out loss  accuracy  ms/step\n{'before':<14}{before}")
    for run in runs:
        print(f"{run.name:<14}{run.evaluate(held_out)}{1e3 * statistics.median(run.seconds):>9.0f}")
    gap = max(abs(a - b) for a, b in zip(stock.losses, lazy.losses, strict=True))
    print(f"\nAt any step, the losses of AdamW and lazify differ by at most {gap:.1e}.\n")
    print(*lazy.optimizer.report().splitlines()[:4], "...", sep="\n")


if __name__ == "__main__":
    main()
