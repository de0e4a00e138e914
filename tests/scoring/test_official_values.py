"""Made-up answers to each benchmark, with their scores and fingerprints, so that any clone checks those.

The values are this package's, as it gave them while it matched the official programs on the real files.
"""

from pathlib import Path

import pytest

from avdialog import score
from tests.helpers import read, write, write_csv

EXPECTED = Path(__file__).with_name("official_values.json")

# An answer and its references, with the words that the editions treat differently.
SENTENCES = [
    ("he holds a red cup .", ["he is holding a cup", "a red cup , I think", "he has a mug in his hand"]),
    ("no , he doesn't talk", ["he does n't say a word .", "no he doesn 't talk", "no , it 's silent"]),
    ("there are 2 people", ["I see two people .", "there are 2 of them", "two men (both young) are there"]),
    ("she walks to the t-shirt", ["she walked to a t-shirt", "she goes and gets the shirt", "she can't find it"]),
    ("", ["it is a kitchen", "in the kitchen ...", "a small kitchen , yes"]),
]
# For each of those, the answer's time spans and the true ones.
SPANS = [
    ([[0, 4.3]], [[1.25, 5], [0, 9.9]]),
    ([[2, 3], [7.05, 12]], [[2.5, 8]]),
    ([[0, 30]], [[6, 4], [10.1, 20.7]]),
    ([], [[0, 1]]),
    ([[1, 2]], []),
]


def avsd(dstc, meteor=False):
    def file(name, side):
        dialogs = []
        for number, (texts, spans) in enumerate(zip(SENTENCES, SPANS, strict=True)):
            turn = {"question": "what ?", "answer": texts[side]}
            if dstc == 10:
                turn["reason"] = [{"timestamp": span} for span in spans[side]]
            dialogs.append({"image_id": f"V{number}", "dialog": [turn]})
        return write(name, {"dialogs": dialogs})

    return score(file("answers.json", 0), file("references.json", 1), meteor=meteor, dstc=dstc)


def nextqa():
    questions = [
        ("CW", "to feed the dogs", "playing with a puppy"),
        ("CH", "by waving her hands", "she waved"),
        ("TP", "sat on the chairs", "stands near a table"),
        ("DC", "two", "three"),
        ("DB", "yes", "Yes"),
        ("DL", "living room", "kitchen"),
    ]
    rows = [{"video": 7, "question": "q", "answer": a, "qid": n, "type": t} for n, (t, a, _) in enumerate(questions)]
    write_csv("test.csv", rows)
    answers = write("answers.json", {7: {n: given for n, (*_, given) in enumerate(questions)}})
    return score(answers, "test.csv", extra_references=write("extra.json", {7: {3: "three", 5: "house"}}))


def nextqa_choice():
    questions = [("CW", 0, 0), ("CH", 1, 2), ("TP", 3, 3), ("TN", 4, 3), ("DC", 2, 2)]
    options = {"a0": "eat", "a1": "run", "a2": "sit", "a3": "wave", "a4": "wave"}
    rows = [{"video": 7, "question": "q", "answer": a, "qid": n, "type": t} for n, (t, a, _) in enumerate(questions)]
    write_csv("val.csv", [row | options for row in rows])
    answers = {f"7_{n}": {"prediction": given} for n, (*_, given) in enumerate(questions)}
    return score(write("answers.json", answers), "val.csv")


def simmc():
    turns = [{"transcript": "hi", "system_transcript": references[0]} for _, references in SENTENCES]
    references = {"dialogue_data": [{"dialogue_idx": 1, "scene_ids": {"0": "shop"}, "dialogue": turns}]}
    predictions = [{"turn_id": n, "response": answer} for n, (answer, _) in enumerate(SENTENCES)]
    return score(write("answers.json", [{"dialog_id": 1, "predictions": predictions}]), write("dev.json", references))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_as_expected(scored, name):
    expected = read(EXPECTED)[name]
    assert scored.references == expected["references"]
    assert scored.scores == pytest.approx(expected["scores"], abs=1e-9)
    assert scored.extras.get("by_type", {}) == pytest.approx(expected["by_type"], abs=1e-9)


@pytest.mark.parametrize("dstc", [7, 8, 10])
def test_each_edition_of_avsd(dstc):
    assert_as_expected(avsd(dstc), f"dstc{dstc}")


@pytest.mark.usefixtures("java")
def test_meteor():
    assert_as_expected(avsd(8, meteor=True), "meteor")


def test_multiple_choice():
    assert_as_expected(nextqa_choice(), "nextqa_choice")


@pytest.mark.usefixtures("nltk_data")
@pytest.mark.parametrize("benchmark", [nextqa, simmc])
def test_wups_and_simmcs_bleu(benchmark):
    assert_as_expected(benchmark(), benchmark.__name__)
