"""`Exact` ignores case and punctuation, and nothing else."""

import sys
import unicodedata

import pytest

from avdialog import score
from avdialog.scoring.exact import is_exact_match
from tests.helpers import write

SAME = [
    ("B.", "B"),
    ("(D)", "d"),
    ("A)", "A"),
    ("**[C]**", "`c`"),
    ("有两只猫。", "有两只猫"),
    ("是的，有两只", "是的有两只"),
    ("¡Sí!", "si\u0301"),
    ("« Straße »", "STRASSE"),
    ("हाँ।", "हाँ"),
    ("don't", "dont"),
    ("don’t", "don ' t"),
    ("he does n't .", "He doesn't."),
    ("t-shirt", "t shirt"),
    ("t-shirt", "tshirt"),
    ("It's a U.S. t-shirt", "its a US t shirt"),
    ("red,blue", "red  blue"),
    ("acoustic_guitar", "acoustic guitar"),
    ("3.5.", "(3.5)"),
    ("2.", "2"),
    ("...5", "5"),
    ("1,000", "1000"),
    ("1–2", "1-2"),
    ("−5", "-5"),
    ("covid-19", "covid 19"),
    ("$ 5", "$5"),
]
DIFFERENT = [
    ("3.5", "35"),
    ("3,5", "35"),
    ("3.5", "3 5"),
    ("1/2", "1.2"),
    ("10:30", "1030"),
    ("0,125", "0125"),
    ("1-2", "12"),
    ("1, 2", "12"),
    ("-5", "5"),
    (".5", "5"),
    ("a part", "apart"),
    ("sí", "si"),
    ("हाँ", "ह"),
    ("$5", "5"),
    ("C++", "C"),
    ("the van", "van"),
    ("", ""),
    ("?", "!"),
]


@pytest.mark.parametrize(("first", "second"), SAME)
def test_texts_that_differ_in_case_and_punctuation_match(first, second):
    assert is_exact_match(first, second) and is_exact_match(second, first)


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_other_differences_count(first, second):
    assert not is_exact_match(first, second) and not is_exact_match(second, first)


def test_every_punctuation_mark_of_unicode_is_ignored():
    marks = [chr(code) for code in range(sys.maxunicode) if unicodedata.category(chr(code)).startswith("P")]
    assert len(marks) > 800
    assert [mark for mark in marks if not is_exact_match(f"{mark}Red{mark} van{mark}", "red van")] == []


def test_a_file_of_answers_is_scored_by_that_rule(tmp_path):
    def dialogs(name, answers):
        listed = [{"image_id": f"v{n}", "dialog": [{"question": "?", "answer": a}]} for n, a in enumerate(answers)]
        return write(tmp_path / name, {"dialogs": listed})

    answers = dialogs("answers.json", ["B.", "¡Sí!", "1.5"])
    references = dialogs("references.json", ["b", ["no", "sí"], "15"])
    assert score(answers, references, meteor=False).statistics["Exact"].each().tolist() == [1, 1, 0]
