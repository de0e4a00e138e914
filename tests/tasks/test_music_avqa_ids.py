"""MUSIC-AVQA's files, in which ids may be repeated or missing."""

import json

import pytest

from avdialog import UserError, score
from avdialog.tasks.music_avqa import MusicAvqaTask
from tests.benchmark_files import music_avqa
from tests.helpers import QUICK, read, write


def question(instrument, answer, **more):
    return {
        "video_id": "00000007",
        "type": '["Audio", "Counting"]',
        "question_content": "Can a <Object> be heard?",
        "templ_values": json.dumps([instrument]),
        "anser": answer,
        **more,
    }


def ids_of(path):
    return [reference.id for reference in MusicAvqaTask.read_references(path)]


def test_a_repeated_id_gets_a_number_that_the_file_does_not_use(tmp_path):
    rows = [question("harp", "yes", question_id=given) for given in (4, 5, 4.0, "4", "4#2")]
    assert ids_of(write(tmp_path / "val.json", rows)) == ["4", "5", "4#1", "4#3", "4#2"]


@pytest.mark.parametrize("blank", [None, "", float("nan")])
def test_a_question_with_no_id_has_the_same_one_wherever_it_stands(tmp_path, blank):
    rows = [question("harp", "yes"), question("oboe", "no", question_id=blank), question("lute", "no", question_id=0)]
    harp, oboe, lute = ids_of(write(tmp_path / "val.json", rows))
    assert (harp, lute) == ("00000007:e6c6f591", "0") and oboe.startswith("00000007:") and oboe != harp
    assert ids_of(write(tmp_path / "reversed.json", rows[::-1])) == [lute, oboe, harp]

    clashing = [rows[0], rows[0], question("lute", "no", question_id=harp)]
    assert ids_of(write(tmp_path / "clash.json", clashing)) == [f"{harp}#1", f"{harp}#2", harp]


def test_one_answer_serves_an_id_only_where_it_repeats_the_question(tmp_path):
    rows = [question("harp", answer, question_id=4) for answer in ("yes", "no", "no")]
    references = write(tmp_path / "val.json", rows)

    def accuracies(answers):
        return score(write(tmp_path / "answers.json", answers), references).statistics["Accuracy"].each().tolist()

    assert accuracies({"4": "no"}) == [0, 1, 1]
    assert accuracies({"4": "yes", "4#1": "no", "4#2": "two"}) == [1, 1, 0]
    write(references, [*rows, question("oboe", "no", question_id=4)])
    with pytest.raises(UserError, match="3 questions have no answer"):
        accuracies({"4": "no"})


def test_every_question_is_trained_on_answered_and_scored(workspace, cli):
    rows = read(music_avqa("val"))
    rows[1]["question_id"] = rows[0]["question_id"]
    del rows[2]["question_id"], rows[3]["question_id"]
    write("val.json", rows)
    dataset = "dataset.reader=music_avqa", f"dataset.train={music_avqa('train')}", "dataset.val=val.json"
    cli("train", "--tag", "music", *QUICK, *dataset, "train.max_steps=1", "decode.method=choose")
    evaluated = json.loads(cli("evaluate", "--run", "models/music", "--split", "val", "--out", "out", "--json").out)

    answers = list(read("out/answers.json").values())
    right = [answer == row["anser"] for answer, row in zip(answers, rows, strict=True)]
    scored = json.loads(cli("score", "out/answers.json", "--references", "val.json", "--json").out)
    assert scored["scores"]["Accuracy"] == evaluated["scores"]["Accuracy"] == sum(right) / len(rows)


@pytest.mark.parametrize(
    ("name", "questions", "new_ids"),
    [("avqa-val.json", 4568, 0), ("first_release/avqa-val.json", 4595, 27), ("v2_test_balance.json", 10819, 1724)],
)
def test_the_official_files_are_scored_question_by_question(testdata, tmp_path, name, questions, new_ids):
    path = testdata / "data/music_avqa" / name
    rows = read(path)
    ids = ids_of(path)
    assert len(set(ids)) == questions
    assert sum(key != str(row.get("question_id")) for key, row in zip(ids, rows, strict=True)) == new_ids

    scored = score(write(tmp_path / "answers.json", dict.fromkeys(ids, "yes")), path)
    assert scored.statistics["Accuracy"].each().tolist() == [row["anser"] == "yes" for row in rows]
