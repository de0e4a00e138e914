"""Plugins that a notebook defines: their fingerprints, and the file that is made of them."""

import re

import pytest

from avdialog.config.notebook import NotebookCode
from avdialog.config.plugins import code_fingerprint
from tests.config.notebooks import Notebook

CODE = """
import xml.dom.minidom
import math as m
from dataclasses import dataclass
from functools import cache
from json import dumps
SLOTS = 4
WORDS = {"a", "b"}
unused = object()

@cache
def scale(x):
    return m.sqrt(x) * len(WORDS)

class Base:
    def kind(self):
        return Memory.__name__

@dataclass
class Shape:
    rows: int = 2

class Memory(Base):
    # a comment
    def __init__(self, slots=SLOTS):
        super().__init__()
        self.slots = slots

    @property
    def size(self):
        return dumps([scale(self.slots), Shape().rows, self.kind(), xml.dom.minidom.Node.ELEMENT_NODE])
"""
CELLS = re.split(r"\n\n(?=class )", CODE)


@pytest.fixture
def notebook(monkeypatch):
    notebook = Notebook(monkeypatch)
    for cell in CELLS:
        notebook(cell)
    return notebook


@pytest.mark.parametrize("names", [["Memory"], ["Base"]])
def test_the_file_does_what_the_cells_do_and_has_nothing_else(notebook, names):
    code = NotebookCode(names)
    assert not code.why_not_alone()
    assert "unused" not in code.source and "# a comment" in code.source and "import xml.dom.minidom" in code.source
    file = {}
    exec(code.source, file)
    assert file["Memory"]().size == notebook.names["Memory"]().size == '[4.0, 2, "Memory", 1]'


@pytest.mark.parametrize("keeps_source", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("# a comment", "# another", False),
        ("unused = object()", "unused = 1", False),
        ("SLOTS = 4", "SLOTS = 5", True),
        ('"b"}', '"c"}', True),
        (") * len", ") + len", True),
        ("rows: int = 2", "rows: int = 3", True),
        ("math as m", "cmath as m", True),
        ("Memory.__name__", "Memory.__doc__", True),
    ],
)
def test_a_fingerprint_follows_all_that_the_code_uses(monkeypatch, old, new, counts, keeps_source):
    fingerprints = []
    for cells in (CELLS, [cell.replace(old, new) for cell in CELLS]):
        notebook = Notebook(monkeypatch)
        for cell in cells:
            notebook(cell, keeps_source)
        fingerprints.append(code_fingerprint("__main__.Memory"))
    assert (fingerprints[0] != fingerprints[1]) == counts
    assert ("has no source of Memory" in NotebookCode(["Memory"]).why_not_alone()) != keeps_source


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("SLOTS = 5", "Memory is not what its source would give now"),
        (CELLS[1].replace("__name__", "__doc__"), "Memory is not what its source would give now"),
        ("def other(self):\n    pass\nMemory.kind = other", "Memory is not what its source would give now"),
        ("import numpy\nWORDS = numpy.zeros(5000)", "it uses the variable WORDS"),
        ("WORDS = list(range(5000))", "it uses the variable WORDS"),
    ],
)
def test_code_that_no_file_would_repeat_is_told_apart(notebook, cell, reason):
    before = code_fingerprint("__main__.Memory")
    notebook(cell)
    assert reason in NotebookCode(["Memory"]).why_not_alone()
    assert code_fingerprint("__main__.Memory") != before


def test_an_array_counts_by_its_values_and_a_log_does_not(notebook):
    notebook("import numpy\nTABLE = numpy.zeros(5000)\nseen = []\ndef loss():\n    seen.append(TABLE[0])")
    before = code_fingerprint("__main__.loss")
    notebook("loss()")
    assert code_fingerprint("__main__.loss") == before
    notebook("TABLE[2500] = 1")
    assert code_fingerprint("__main__.loss") != before


@pytest.mark.parametrize(
    ("cell", "change"),
    [
        ("class Config:\n    pass\nTHING = Config()\nTHING.slots = 4", "THING.slots = 8"),
        ("import torch\nTHING = torch.nn.Linear(2, 2)", "THING.weight.data += 1"),
        ("import numpy\nTHING = {'table': numpy.zeros(3000)}", "THING['table'][1500] = 1"),
        ("import types\nTHING = types.SimpleNamespace(layers=[1])", "THING.layers = [2]"),
        ("import torch\nTHING = torch.float16", "THING = torch.bfloat16"),
        ("import re\nTHING = re.compile('a')", "THING = re.compile('b')"),
    ],
)
def test_an_object_counts_by_what_it_holds(notebook, cell, change):
    notebook(f"{cell}\ndef loss():\n    return THING")
    before = code_fingerprint("__main__.loss")
    assert code_fingerprint("__main__.loss") == before
    notebook(change)
    assert code_fingerprint("__main__.loss") != before
