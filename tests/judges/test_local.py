import csv
import json
from pathlib import Path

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


@pytest.mark.parametrize(
    ("text", "declines", "claim"),
    [
        ("i can't really tell", True, ""),
        ("hard to say, it is too dark", True, "it is too dark"),
        ("the video does not show what he holds", True, ""),
        ("he is holding something but i don't know what", True, "he is holding something"),
        ("i am not sure, but it is a cup", False, "it is a cup"),
        ("a cup, though i cannot make out the colour", False, "a cup"),
        ("no, i cannot hear him say anything", False, "no, i cannot hear him say anything"),
        ("he doesn't know the song", False, "he doesn't know the song"),
        ("the water is not clear", False, "the water is not clear"),
    ],
)
def test_declining_is_told_from_guessing_and_from_denying(text, declines, claim):
    assert wording.declines("what is he holding?", text) == declines
    assert wording.claim(text) == claim


@pytest.mark.parametrize(
    ("question", "text", "words"),
    [
        ("what is in his hand?", "the man is holding two books", ["two", "book"]),
        ("what is in his hand?", "he is holding some kind of object in his left hand", []),
        ("what does he do?", "he sits", ["sitting"]),
        ("what does he do?", "he does things in the kitchen", []),
        ("what does he eat?", "he doesn't eat anything", ["no"]),
        ("who comes in?", "a lady comes in", ["woman"]),
        ("is the tone high or low?", "the tone is high", ["high"]),
        ("is the tone high or low?", "it is high or low", []),
        ("which way does it move?", "it moves up", ["up"]),
        ("which way does it move?", "it moves", []),
        ("what does he do with the light?", "he turns it off", ["turn"]),
        ("what does he pick up?", "he picks something up", []),
    ],
)
def test_news_is_what_a_text_adds_to_its_question(question, text, words):
    assert wording.news(question, text) == set(map(wording.stem, words))


@pytest.mark.parametrize(
    "phrasing",
    [
        *("{0} and then {1}", "{0} before {1}", "{0}, followed by {1}", "{0}. after that {1}", "{0}, after which {1}"),
        *("after {0}, {1}", "after {0} {1}", "once {0}, {1}", "first {0} and last {1}", "{0} and finally {1}"),
        *("{1} after {0}", "before {1}, {0}", "{1}, but first {0}", "{1}, but before that {0}"),
        "at the end {1}, and at the start {0}",
    ],
)
def test_events_come_in_the_order_of_time_however_they_are_phrased(phrasing):
    in_time = ["the dog barks", "she opens the door"]
    told = wording.events("what happens?", phrasing.format(*in_time))
    assert [event.text for event in told] == in_time
    other = wording.events("what happens?", " then ".join(in_time))
    assert wording.agreement(told, other, np.eye(2)) == 1
    assert wording.agreement(told, other, 1 - np.eye(2)) == -1


def test_an_echo_of_the_question_is_no_answer_unless_it_offers_a_choice():
    assert wording.echoes("where does he walk?", "he walks")
    assert not wording.echoes("where does he walk?", "he walks out")
    assert not wording.echoes("does he walk or run?", "he walks")


def test_things_that_are_only_listed_have_no_order():
    listed = wording.events("what does he take?", "a cup and a plate")
    assert not wording.can_differ(listed, listed)
    story = wording.events("what does he do?", "he takes a cup and a plate, then leaves")
    assert wording.agreement(story, story, np.eye(3)[[1, 0, 2]]) == 1
    assert not wording.swaps_roles("a cup and a plate", "a plate and a cup")
    assert wording.swaps_roles("from the hall to the stairs", "she goes from the stairs to the hall")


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
def test_evasive_answers_and_the_wrong_order_get_little_on_held_out_cases(correct):
    """The cases are made up and model-labelled. The formula was not tuned on them, so do not tune it on them."""
    values = {}
    for row in csv.DictReader(Path(__file__).with_name("held_out.csv").read_text().splitlines()):
        value = correct(row["question"], row["references"].split(" ; "), [row["answer"]])[0]
        values.setdefault(row["kind"], []).append(value)
    means = {kind: float(np.mean(each)) for kind, each in values.items()}
    print(means)
    assert max(means["evasive"], means["wrong order"], means["wrong"]) < 0.25
    assert min(means["right"], means["right order"], means["as vague as the reference"]) > 0.75


@pytest.mark.slow
def test_a_model_that_guesses_the_sound_is_at_chance(correct):
    sounds = [f"i hear {sound} ." for sound in ("rain", "sea waves", "a rooster", "a dog barking", "a baby crying")]
    values = [correct("what can you hear ?", [sound], sounds) for sound in sounds]
    assert np.allclose(values, np.eye(len(sounds)), atol=0.05)


@pytest.mark.slow
def test_its_signature_is_not_that_of_the_released_formula():
    assert avdialog.judge().signature != "judge:local:6a20471a"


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
    assert results["Correct"]["pearson"]["r"] >= 0.81


def test_a_direction_is_a_word_that_counts():
    assert wording.supported_share("up or down", ["it moves up"]) == 0.5
    assert wording.is_part_of("up", "it moves up") and not wording.is_part_of("sits down", "he sits up")
