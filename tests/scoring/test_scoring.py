import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer import ptbtokenizer

from avdialog import UserError, score
from avdialog.scoring import meteor
from avdialog.scoring.overlap import NGramWeights, Sentence, agreement, cider, text_statistics
from avdialog.scoring.spans import read_durations, span_statistics
from avdialog.scoring.tokenizer import DELETED, tokenize
from avdialog.tasks.pairing import References
from avdialog.tasks.score import open_scorer
from tests.helpers import ROOT, read, write

REFERENCES = {
    "dstc7": "data/avsd/test_set4DSTC7-AVSD_multiref.json",
    "dstc8": "data/avsd/test_set4DSTC8-AVSD_multiref.json",
    "dstc10": "data/avsd/test_set4DSTC10-AVSD_multiref+reason.json",
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("system", ["dstc7_hear", "dstc8_hear", "dstc8_baseline", "dstc10_made_up"])
@pytest.mark.usefixtures("java")
def test_the_official_scores(testdata, system, monkeypatch):
    # A Java set to German prints decimal commas.
    monkeypatch.setenv("_JAVA_OPTIONS", "-Duser.language=de -Duser.country=DE" if system == "dstc8_hear" else "")
    path, expected = (
        testdata / f"checks/scoring/{system}.json",
        read(testdata / f"checks/scoring/{system}.expected.json"),
    )
    scorer = open_scorer(References(file=testdata / REFERENCES[system.partition("_")[0]]))
    scored = scorer.score(read(path), path)
    assert {name: scored.scores[name] for name in expected["scores"]} == pytest.approx(expected["scores"], abs=1e-9)
    assert scored.caveats == (["missing:9"] if "dstc10" in system else [])
    for name in ("Bleu_1", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr"):
        assert scored.statistics[name].each() == pytest.approx([item[name] for item in expected["items"]], abs=1e-9)
    _, references = scorer.edition._sentences(scored.items)
    assert [[" ".join(s.words) for s in theirs] for theirs in references] == [
        item["refs_tok"] for item in expected["items"]
    ]


@pytest.mark.slow
def test_real_files_that_mislead(testdata, cli):
    dstc7, dstc8, dstc10 = (testdata / path for path in REFERENCES.values())
    hear, made_up = testdata / "checks/scoring/dstc7_hear.json", testdata / "checks/scoring/dstc10_made_up.json"
    assert "95 answers are for unknown videos" in cli.refuses("score", hear, "--references", dstc8)
    assert "of DSTC8, not of DSTC7" in cli.refuses("score", hear, "--references", dstc8, "--dstc", 7)
    assert "1710 of 1710 answers are still __UNDISCLOSED__" in cli.refuses(
        "score", testdata / "data/avsd/test_set4DSTC7-AVSD.json", "--references", dstc7
    )
    assert (
        "one-reference:not-comparable"
        in score(hear, testdata / "data/avsd/lbl_test_set4DSTC7-AVSD.json", meteor=False).signature
    )
    measured = score(made_up, dstc10, meteor=False, durations=testdata / "data/charades").extras["whole_video"]
    assert measured == pytest.approx({"IoU-1": 0.539, "IoU-2": 0.569}, abs=5e-4)
    assert "IoU-1 53.9 and IoU-2 56.9 (quoted" in cli("score", made_up, "--references", dstc10, "--no-meteor").out


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("he doesn 't talk", "he doesn t talk"),
        ("He doesn't,\rdoesn’t", "he does n't does n't"),
        ("it 's a man's t-shirt", "it 's a man 's t-shirt"),
        ("can 't , cannot , gonna", "can t can not gon na"),
        ("(red) [x] {y}", "-lrb- red -rrb- -lsb- x -rsb- -lcb- y -rcb-"),
        ('"hi" ... ok!? no.', "hi ok !? no"),
        ("and/or 5:30 a.m. 1,000 3.5 tv. mr. x", "and/or 5:30 a.m. 1,000 3.5 tv mr. x"),
        ("yes,he is.he left", "yes he is.he left"),
        ("i 'm they 're we've he 'll you 'd", "i 'm they 're we 've he 'll you 'd"),
        ("can't won't wanna gotta", "ca n't wo n't wan na got ta"),
        ("on the t. v. talk—she lady‘s", "on the t. v. talk she lady s"),
        ("“hi” – then… ok", "hi then ok"),
        (":-) :) =)", ":--rrb- :-rrb- =-rrb-"),
        ("etc. mrs. dr. vs. o'clock ma'am 'em <unk> what?he",) * 2,
    ],
)
def test_tokenising(text, tokens):
    assert tokenize(text) == tokens.split()


def java_tokens(texts):
    Path("all.txt").write_text("\n".join(" ".join(text.split()) for text in texts) + "\n")
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = ["java", "-cp", jar, "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase", "all.txt"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [[word for word in line.split() if word not in DELETED] for line in lines]


@pytest.mark.usefixtures("java")
def test_the_tokeniser_agrees_with_javas_on_the_validation_dialogs(testdata):
    dialogs = read(testdata / "data/avsd/valid_set4DSTC7-AVSD.json")["dialogs"]
    texts = [
        t for d in dialogs for t in (d["caption"], d["summary"], *(turn[key] for turn in d["dialog"] for key in turn))
    ]
    differing = [text for text, theirs in zip(texts, java_tokens(texts), strict=True) if tokenize(text) != theirs]
    assert len(texts) > 39_000 and differing == []


sentences = st.lists(st.sampled_from("abcde"), min_size=1, max_size=9)


@given(
    st.lists(st.tuples(sentences | st.just([]), st.lists(sentences, min_size=1, max_size=4)), min_size=2, max_size=6)
)
def test_the_metrics_equal_pycocoevalcaps(questions):
    answers = {n: [" ".join(answer)] for n, (answer, _) in enumerate(questions)}
    references = {n: list(map(" ".join, theirs)) for n, (_, theirs) in enumerate(questions)}
    ours = text_statistics(
        [Sentence(a) for a, _ in questions], [list(map(Sentence, theirs)) for _, theirs in questions]
    )
    expected = [
        *Bleu().compute_score(references, answers, verbose=0)[0],
        *(m.compute_score(references, answers)[0] for m in (Rouge(), Cider())),
    ]
    assert [statistic.score() for statistic in ours.values()] == pytest.approx(expected, abs=1e-9)


@given(st.lists(sentences, min_size=2, max_size=6))
def test_the_agreement_of_candidates_is_cider(texts):
    candidates = list(map(Sentence, texts))
    weights = NGramWeights([candidate] for candidate in candidates)
    expected = [cider(answer, [other], weights) for answer in candidates for other in candidates]
    assert agreement(candidates, "CIDEr", weights).ravel() == pytest.approx(expected, abs=1e-9)


def test_spans():
    found = span_statistics([[(0, 2), (8, 9)], [], [(0, 1)]], [[(1, 3), (5, 4)], [(0, 1)], []])
    assert found["IoU-1"].score() == pytest.approx(1 / 9) and found["IoU-2"].score() == pytest.approx(1 / 8)


@pytest.mark.parametrize(
    "text",
    [
        "A1.mp4 3.5\n007.mp4 12\n",
        "id,length\r\nA1,3.5\r\n\r\n7, 12",
        'video;seconds\n"A1";3,5\n007;12',
        "A1\t3.5\n007\t12",
        'Length,scene,id\n3.5,"hall, dark",A1\n12,kitchen,007',
    ],
)
def test_durations(text):
    Path("d.csv").write_text(text)
    assert read_durations(Path("d.csv")) == {"A1": 3.5, "7": 12}


TRUTH = {
    "007": ["he has a red cup", "a cup"],
    "B": ["no , it 's dark", "it is dark"],
    "C": ["two men", "there are two"],
}
ANSWERS = {"007": "he has a cup .", "B": "it is 2 dark", "C": ""}


def as_dialogs(answers, history=1):
    earlier = [{"question": "q", "answer": "a"}] * history
    return {
        "dialogs": [{"image_id": v, "dialog": [*earlier, {"question": "q", "answer": a}]} for v, a in answers.items()]
    }


def as_coco(references):
    images = [{"id": n, "name": f"{video}_1"} for n, video in enumerate(references)]
    return {
        "images": images,
        "annotations": [{"image_id": n, "caption": t} for n, ts in enumerate(references.values()) for t in ts],
    }


def scores_of(answers, references=None, dstc=8):
    return score(write("a.json", answers), write("r.json", references or as_coco(TRUTH)), meteor=False, dstc=dstc)


def test_either_layout_any_order_with_or_without_history():
    expected = scores_of(as_dialogs(ANSWERS)).scores
    backwards = dict(reversed(ANSWERS.items()))
    for answers in (
        as_dialogs(backwards),
        as_dialogs(ANSWERS, 0),
        as_dialogs(ANSWERS)["dialogs"],
        as_coco({v: [a] for v, a in ANSWERS.items()}),
    ):
        assert scores_of(answers).scores == expected
    assert (
        scores_of(as_dialogs({7: ANSWERS["007"], "B": ANSWERS["B"], "C": None}), as_dialogs(TRUTH)).scores == expected
    )
    assert scores_of(as_dialogs(ANSWERS), dstc=7).scores["Bleu_1"] != expected["Bleu_1"]


@pytest.mark.parametrize(
    ("answers", "dstc", "message"),
    [
        (as_dialogs({"B": "x"}), 8, "2 questions have no answer"),
        (as_dialogs(ANSWERS | {"D": "x"}), 10, "1 answers are for unknown videos"),
        (as_dialogs(ANSWERS)["dialogs"] * 2, 7, "3 questions are repeated"),
        (as_dialogs(ANSWERS, 0), 10, "3 answers have another number of turns"),
        (as_dialogs(ANSWERS | {"C": "__UNDISCLOSED__"}), 8, "1 of 3 answers are still"),
        (as_dialogs(TRUTH), 8, "several answers"),
        (
            [{"image_id": "B", "dialog": [{"answer": "x", "reason": [{"timestamp": [0, 1e12]}]}]}],
            10,
            "within 86400 seconds",
        ),
        ([{"image_id": "B", "dialog": [{"answer": "x", "reason": [{"timestamp": "12"}]}]}], 10, '"reason" must be'),
    ],
)
def test_answers_that_do_not_fit_are_refused_with_counts(answers, dstc, message):
    with pytest.raises(UserError, match=message):
        scores_of(answers, dstc=dstc)


def test_in_dstc10_a_missing_dialog_scores_as_empty_and_is_marked():
    partial = scores_of(as_dialogs({video: answer for video, answer in ANSWERS.items() if answer}), dstc=10)
    assert partial.scores == scores_of(as_dialogs(ANSWERS), dstc=10).scores and "missing:1" in partial.signature


def fake_java(script, monkeypatch):
    Path("bin").mkdir()
    Path("bin/java").write_text(f"#!/bin/sh\n{script}\n")
    Path("bin/java").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo no heap >&2; exit 1", "stopped early .no heap"),
        ("exec sleep 60", "silent for 1 seconds"),
        ("exec yes", "instead of statistics"),
    ],
)
def test_a_dead_or_silent_java_is_an_error(script, message, monkeypatch):
    fake_java(script, monkeypatch)
    monkeypatch.setattr(meteor, "SILENCE_SECONDS", 1 if "sleep" in script else 30)
    with pytest.raises(UserError, match=message):
        meteor.meteor_statistic([["a"]], [[["a"]]])


def test_without_java_the_other_scores_come_with_one_line_and_no_torch():
    files = [write("a.json", as_dialogs(ANSWERS)), "--references", write("dstc8.json", as_coco(TRUTH)), "--json"]
    code = "import sys; from avdialog.cli.main import run; run(sys.argv[1:]); assert 'torch' not in sys.modules"
    result = subprocess.run(
        [sys.executable, "-c", code, "score", *files], capture_output=True, text=True, env={"PATH": ""}, check=True
    )
    assert result.stderr.splitlines() == ["METEOR is left out. To get it, install Java 8 or newer."]
    assert list(json.loads(result.stdout)["scores"]) == [
        "Bleu_1",
        "Bleu_2",
        "Bleu_3",
        "Bleu_4",
        "ROUGE_L",
        "CIDEr",
        "Exact",
    ]


def test_the_kept_answers_give_the_row_of_the_results_page(testdata):
    scores = score(ROOT / "docs/results/dstc7.json.gz", testdata / REFERENCES["dstc7"], meteor=False).scores
    (row,) = [line for line in (ROOT / "docs/results.md").read_text().splitlines() if "| **`mixer_text`** |" in line]
    assert all(f"| {100 * scores[name]:.1f} [" in row for name in ("Bleu_4", "ROUGE_L", "CIDEr"))


def test_exact_ignores_case_and_punctuation_and_nothing_else():
    answers = {"007": "A cup.", "B": "it is 2 dark", "C": ""}
    assert scores_of(as_dialogs(answers), dstc=7).statistics["Exact"].each().tolist() == [1, 0, 0]


@pytest.mark.parametrize("images", ["name", "file_name", None])
def test_coco_results(images):
    references = as_coco(TRUTH)
    if images != "name":
        references["images"] = images and [{"id": n, "file_name": f"{video}.mp4"} for n, video in enumerate(TRUTH)]
    results = [{"image_id": n, "caption": text} for n, text in enumerate(ANSWERS.values())]
    assert scores_of(results[::-1], references).scores == scores_of(as_dialogs(ANSWERS)).scores


def test_answers_to_other_questions_about_the_same_videos_are_refused():
    with pytest.raises(UserError, match="3 of 3 answers are to other questions"):
        scores_of(as_dialogs(ANSWERS, history=3))


def test_scores_say_what_they_leave_out(caplog):
    every_turn = as_dialogs(ANSWERS)
    every_turn["dialogs"][0]["dialog"][0] = {"question": "q", "answer": "its own"}
    assert (
        "last-turns-only" in scores_of(every_turn, as_dialogs(TRUTH)).signature and "1 earlier answers" in caplog.text
    )
    scores_of(as_dialogs({"B": "a b"}), as_dialogs({"B": "a b"}))
    assert "CIDEr needs more than one question" in caplog.text


def test_durations_with_a_third_column_are_refused():
    Path("d.csv").write_text("video,start,end\nA1,0,20\n")
    with pytest.raises(UserError, match="two columns"):
        read_durations(Path("d.csv"))


@pytest.mark.usefixtures("java")
@pytest.mark.parametrize("dstc", [7, 8, 10])
def test_made_up_answers_get_the_scores_of_the_official_programs(dstc):
    """The organisers' procedure, run with Java's tokeniser and pycocoevalcap's scorers."""
    rng = np.random.default_rng(dstc)
    words = "a I he doesn 't it's man , . (red) cup holds 2 walks no. t-shirt can't the ... rooms".split()  # noqa: SIM905

    def text():
        return " ".join(["one", *rng.choice(words, rng.integers(2, 12))])

    answers, references = ({f"V{n}": [text() for _ in range(count)] for n in range(30)} for count in (1, 6))

    def tokenised(texts, remove):
        def kept(word):
            return not remove or (len(word) > 1 if dstc == 7 else word not in ",.")

        cleaned = [" ".join(filter(kept, each.split())) for theirs in texts.values() for each in theirs]
        lines = iter(java_tokens(cleaned))
        return {video: [" ".join(next(lines)) for _ in theirs] for video, theirs in texts.items()}

    pair = tokenised(references, dstc == 10), tokenised(answers, True)
    expected = dict(
        zip(["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4"], Bleu().compute_score(*pair, verbose=0)[0], strict=True)
    )
    expected |= {"ROUGE_L": Rouge().compute_score(*pair)[0], "CIDEr": Cider().compute_score(*pair)[0]}
    ours = scores_of(as_dialogs({video: text for video, (text,) in answers.items()}), as_coco(references), dstc).scores
    assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=1e-9)
