"""Reading a knowledge graph's triples, in the forms that people save them in."""

import codecs
import csv
import gzip
import pathlib
import re
import tarfile
import zlib

import numpy as np

SPLITS = "train", "valid", "test"
COLUMN_NAMES = (
    {"head", "subject", "source", "from", "h", "s"},
    {"relation", "predicate", "rel", "r", "p"},
    {"tail", "object", "target", "to", "t", "o"},
)


def parse(data: bytes, name: str) -> list[tuple[str, ...]]:
    """(head, relation, tail) for each line. Tabs, commas or semicolons separate them."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        number = data[: error.start].count(b"\n") + 1
        raise ValueError(f"{name}, line {number}: this is not UTF-8. Save it as UTF-8.") from None
    lines = [(n, x) for n, x in enumerate(text.splitlines(), start=1) if x.strip(" \t,;")]
    if not lines:
        raise ValueError(f"{name} holds no triples.")
    separator = max("\t,;", key=lambda candidate: sum(candidate in line for _, line in lines))
    # Between tabs, a quotation mark is part of the name: `"Heroes"` is an album, `Heroes` a series.
    # But a program that quotes its fields quotes the relation, in the middle, on every line.
    is_quoted = separator != "\t" or all(re.search(r'\t *"[^\t]*" *\t', x) for _, x in lines)
    quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE

    triples = []
    for number, line in lines:
        row = next(csv.reader([line], delimiter=separator, quoting=quoting, skipinitialspace=True))
        fields = [field.strip() for field in row]
        if len(fields) < 3 or not all(fields[:3]) or any(fields[3:]):
            raise ValueError(f"{name}, line {number}: expected head, relation, tail: {line!r}")
        triples.append(tuple(fields[:3]))

    first = [field.lower() for field in triples[0]]
    order = [i for names in COLUMN_NAMES for i, field in enumerate(first) if field in names]
    if len(order) == 3 and all(names.intersection(first) for names in COLUMN_NAMES):
        if len(triples) == 1:
            raise ValueError(f"{name}, line {lines[0][0]}: no triples follow this header.")
        return [tuple(triple[i] for i in order) for triple in triples[1:]]
    if len(triples) > 100 and set(triples[0]).isdisjoint(x for row in triples[1:] for x in row):
        raise ValueError(
            f"{name}, line {lines[0][0]}: {triples[0]} looks like a header. Remove it, or name "
            "the columns head, relation and tail."
        )
    return triples


def unpack(path: pathlib.Path) -> dict[str, bytes]:
    """The splits' files in a tar archive, from whichever of its folders holds them."""
    files = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = pathlib.Path(member.name).name
                if name in files:
                    raise ValueError(
                        f"{path} holds more than one {name}. Unpack it, and pass a folder."
                    )
                if member.isfile() and name.removesuffix(".txt") in SPLITS:
                    files[name] = archive.extractfile(member).read()
            archive.fileobj.read()  # a compressed archive's checksum is at its very end
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is truncated, damaged or no tar archive. Fetch it again."
        ) from error
    return files


def read(path: pathlib.Path) -> tuple[dict[str, np.ndarray], int, int]:
    """The splits in a folder or tar file as ids, and the counts of entities and of relations.

    Each triple also appears reversed, under a relation of its own, so that predicting tails
    covers heads too.
    """
    if path.is_dir():
        files = {file.name: file.read_bytes() for file in path.glob("*.txt")}
    else:
        files = unpack(path)
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}

    def number(names: dict[str, int], name: str) -> int:
        return names.setdefault(name, len(names))

    splits = {}
    for split in SPLITS:
        if (name := f"{split}.txt") not in files:
            raise ValueError(f"{path} has no {name}. It needs train.txt, valid.txt and test.txt.")
        rows = []
        for head, relation, tail in parse(files[name], name):
            h, r, t = (
                number(entities, head),
                2 * number(relations, relation),
                number(entities, tail),
            )
            rows += [(h, r, t), (t, r + 1, h)]
        splits[split] = np.array(rows)
    return splits, len(entities), 2 * len(relations)
