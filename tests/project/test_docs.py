"""The code in the README, the docs, the docstrings and the examples runs."""

import codecs
import doctest
import importlib
import itertools
import re
import runpy
import tarfile

import pytest

import dualadam.tf.legacy
import dualadam.torch
from dualadam import parity
from examples.link_prediction import triples
from tests.conftest import ROOT, run_python
from tests.project import pages

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [x for x in PAGES if pages.examples(x)], ids=lambda x: x.name)
@pytest.mark.slow
def test_a_pages_examples_print_what_it_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = pages.examples(page)
    if page.name == "README.md":  # its command runs the reader's own script
        script, commands, *_ = pages.examples(ROOT / "docs/run.md")
        summary = commands.output[commands.output.index("dualadam:") :]
        examples = [script, *(x._replace(output=summary) for x in examples)]
    pages.run(examples)


def test_the_docs_name_only_targets_that_exist():
    named = {x for page in PAGES for x in re.findall(r"(?m)(?:^|`)make ([\w-]+)", page.read_text())}
    assert len(named) > 10
    assert named <= set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))


def test_links_lead_somewhere():
    links = [(x, y) for x in PAGES for y in re.findall(r"\]\((?!http)([^)#]+)", x.read_text())]
    assert len(links) > 10
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def public_objects():
    for package in (dualadam.torch, dualadam.tf, dualadam.tf.legacy, parity):
        yield from filter(callable, (getattr(package, name) for name in package.__all__))


def test_every_public_name_has_an_example():
    assert [x for x in public_objects() if ">>>" not in x.__doc__] == []


BASES = [f"dualadam.{x}" for x in ("torch.engine.methods", "tf.methods", "reference")]


@pytest.mark.parametrize("name", sorted({*BASES, *(x.__module__ for x in public_objects())}))
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert (failed, attempted > 0) == (0, True)


PLAIN = "007\t_is_a\tb\nb\t_has\tc\n"


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.encode("utf-16"),
        ("\n" + PLAIN.replace("\n", "\n\t\t\n\n")).encode(),
        ("Head\tRelation\tTail\n" + PLAIN).encode(),
        b"subject,object,predicate\n007,b,_is_a\nb,c,_has",
        b'"007", "_is_a", "b",\nb, _has, c,\n',
        PLAIN.replace("\t", ";").encode(),
        b'"head"\t"relation"\t"tail"\n"007"\t"_is_a"\t"b"\n"b"\t"_has"\t"c"\n',
        b'007\t"_is_a"\t"b"\n"b"\t"_has"\t"c"\n',
    ],
)
def test_triples_read_the_same_however_they_were_saved(data):
    assert triples.parse(data, "train.txt") == [("007", "_is_a", "b"), ("b", "_has", "c")]


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (b"a\tr\tb\n\na\tr\n", 3),
        (b"a,r,b,1.0\n", 1),
        (b"head,relation,tail\n", 1),
        (b"a\tr\tb\n\xe9\tr\tb", 2),
        (b"left,link,right\n" + b"a,is,b\n" * 200, 1),
    ],
)
def test_a_bad_line_of_triples_is_named(data, line):
    with pytest.raises(ValueError, match=f"train.txt, line {line}:"):
        triples.parse(data, "train.txt")


def test_between_tabs_a_quotation_mark_is_part_of_the_name():
    assert triples.parse(b'"Heroes"\tunlike\tHeroes\n', "x") == [('"Heroes"', "unlike", "Heroes")]


def test_a_doubtful_archive_is_refused(tmp_path):
    def pack(*folders):
        with tarfile.open(path := tmp_path / "splits.tar.gz", "w:gz") as archive:
            for folder, split in itertools.product(folders, triples.SPLITS):
                archive.add(tmp_path / "triples", f"{folder}/{split}.txt")
        return path

    (tmp_path / "triples").write_text(PLAIN)
    assert triples.read(pack("a"))[1:] == (3, 4)
    with pytest.raises(ValueError, match=r"more than one train\.txt"):
        triples.read(pack("a", "b"))
    path = pack("a")
    for length in (-4, -40, 20, 0):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(ValueError, match="truncated"):
            triples.read(path)


@pytest.mark.slow
def test_link_prediction_learns_a_symmetric_relation(tmp_path):
    pairs = [(f"a{i}", f"b{i}") for i in range(300)]
    lines = [f"{a},likes,{b}" for a, b in pairs] + [f"{b},likes,{a}" for a, b in pairs]
    for name, part in {"train": lines[:560], "valid": lines[560:580], "test": lines[580:]}.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(part))
    options = "--epochs", 15, "--rates", 0.05, "--plot", tmp_path / "plot.png"
    output = run_python("-m", "examples.link_prediction", tmp_path, *options).stdout
    test_mrrs = [float(line.split("|")[4]) for line in output.splitlines()[2:]]
    assert len(test_mrrs) == 6
    assert min(test_mrrs) > 0.9


def test_the_list_of_patches_is_up_to_date():
    """`python scripts/write_patch_list.py` writes it."""
    section = runpy.run_path(str(ROOT / "scripts/write_patch_list.py"))["section"]()
    assert section.count("\n|") > 40
    assert section in (ROOT / "docs/review.md").read_text()
