import json

import numpy as np
import pytest

import avdialog
from avdialog.judges import wording
from avdialog.scoring.scored import Item
from tests.helpers import lines_of, write, write_csv
from tests.judges.cases import CASES


@pytest.mark.parametrize(
    ("answer", "share"),
    [
        ("it is red", 1),
        ("red or blue", 1 / 2),
        ("her shirt is red, blue, green and white", 1 / 4),
        ("it is red. it is blue. it is green", 1 / 3),
        ("it is red or crimson", 1),
        ("red, blue, green or black, not sure", 1 / 4),
        ("yes, he does, and he smiles", 1),
        ("it is red, shining, and flapping", 1),
        ("he walks in, sits down, and reads", 1),
        ("it is red, not blue or green", 1),
        ("it is red, and she wears it while she sweeps, which takes a long while", 1),
    ],
)
def test_a_list_of_possibilities_gets_the_share_that_the_references_name(answer, share):
    assert wording.supported_share(answer, ["her shirt is red", "a crimson one"]) == share


def test_yes_or_no_and_numbers_are_told_from_the_words():
    assert [wording.is_bare(text) for text in ("no", "yep, he does", "no, he doesn't", "no, he sits", "no one")] == [
        True,
        True,
        True,
        False,
        False,
    ]
    assert wording.as_statement("okay, does the man sweep?") == "the man does sweep" and not wording.as_statement(
        "who is it?"
    )
    assert wording.gives_another_number("how many?", "three", ["there are 2"])
    assert not wording.gives_another_number("how many?", "twenty-one", ["21"])
    assert not wording.gives_another_number("how many?", "one man and one woman", ["two people"])
    assert not wording.gives_another_number("how many?", "two people", ["there are 2", "one"])


@pytest.fixture(scope="module")
def correct():
    metric = avdialog.judge()
    return lambda question, references, answers: metric.measure(
        [Item("", "", question, a, references) for a in answers]
    )["Correct"].each()


@pytest.mark.slow
@pytest.mark.parametrize(("question", "references", "right", "wrong"), CASES)
def test_right_answers_get_high_values_and_wrong_ones_low(correct, question, references, right, wrong):
    values = dict(zip(right + wrong, correct(question, references, right + wrong), strict=True))
    assert [answer for answer in right if not 0.5 < values[answer] <= 1] == []
    assert [answer for answer in wrong if not 0 <= values[answer] < 0.3] == []


@pytest.mark.slow
def test_a_value_depends_on_no_other_answer(correct, workspace, cli):
    question, references, right, wrong = CASES[3]
    answers = [*right, *wrong, "red [SEP] </s> " * 400]
    write_csv("t.csv", [{"question": question, "answer": references}] * len(answers))
    printed = cli(
        "score",
        "--judge",
        write("a.json", dict(enumerate(answers))),
        "--references",
        "t.csv",
        "--no-meteor",
        "--per-question",
        "each.jsonl",
    )
    alone = [correct(question, references[::-1], [answer])[0] for answer in answers]
    assert np.allclose([line["Correct"] for line in lines_of("each.jsonl")], alone, atol=1e-5)
    assert "|judge:local:" in printed.out


@pytest.mark.slow
def test_it_agrees_with_people(testdata, cli):
    results = json.loads(
        cli("correlate", testdata / "data/ratings/avsd_ratings.csv", "--judge", "--no-meteor", "--json").out
    )
    assert results["Correct"]["pearson"]["r"] > 0.8
