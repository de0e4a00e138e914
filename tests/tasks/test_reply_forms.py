import json
from pathlib import Path

import pytest

from avdialog.config.settings import DatasetSettings
from avdialog.tasks import get_task
from avdialog.tasks.task import TRUE_OR_FALSE, YES_OR_NO, asked_dialogs, reply_forms
from tests.helpers import spec_of, split_of, write
from tests.media import write_video
from tests.mock_server import MockServer, completion, parts_of
from tests.video_models import tiny_video_model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(*answers, **columns):
    return [{"video": "a", "question": f"q{answer}?", "answer": answer, **columns} for answer in answers]


def forms_of(content, reader="table", **settings):
    task = get_task(DatasetSettings(reader=reader, test=write("test.json", content), **settings), "test")
    return reply_forms(task, asked_dialogs(task.dialogs(), task))


def test_a_yes_or_no_benchmark_asks_for_that_but_not_of_its_open_questions():
    assert forms_of(rows("Yes", "no.", "a dog")) == {"qYes?": YES_OR_NO, "qno.?": YES_OR_NO}
    assert set(forms_of(rows("True", "false")).values()) == {TRUE_OR_FALSE}


def test_a_type_of_yes_or_no_questions_counts_but_a_stray_yes_does_not():
    open_questions = rows("rain", "wind", "a dog", "yes", type="open")
    assert forms_of(open_questions) == {}
    assert forms_of(open_questions + rows("no", type="presence")) == {"qno?": YES_OR_NO}


def test_the_wording_tells_where_types_or_answers_do_not():
    asked = {"What can you hear?": "rain", "What sound is it?": "wind", "Can you hear a dog?": "no"}
    mixed = [{"video": "a", "question": question, "answer": answer} for question, answer in asked.items()]
    assert forms_of(mixed) == {"Can you hear a dog?": YES_OR_NO}
    withheld = [{"video": "a", "question": question} for question in asked]
    assert forms_of(withheld) == {} and forms_of(withheld[2:]) == {"Can you hear a dog?": YES_OR_NO}


def test_dialogs_and_files_of_references_count_too():
    dialogs = {"dialogs": [{"image_id": "a", "dialog": rows("yes", "no")}]}
    assert forms_of(dialogs, "avsd") == {"qyes?": YES_OR_NO, "qno?": YES_OR_NO}
    references = write("references.json", {"dialogs": [{"image_id": "a", "dialog": rows("no")}]})
    asked = {"dialogs": [{"image_id": "a", "dialog": [{"question": "qno?", "answer": "__UNDISCLOSED__"}]}]}
    assert forms_of(asked, "avsd", references=references) == {"qno?": YES_OR_NO}


def test_music_avqa_asks_for_its_short_answers():
    entries = [
        {
            "video_id": "1",
            "question_id": number,
            "question_content": question,
            "type": '["Audio", "A"]',
            "anser": answer,
        }
        for number, (question, answer) in enumerate([("How many?", "two"), ("Is it loud?", "yes")])
    ]
    forms = forms_of(entries, "music_avqa")
    assert forms["Is it loud?"] == YES_OR_NO and "spell out any number" in forms["How many?"]


def test_a_baseline_that_does_as_it_is_told_gets_full_marks(cli):
    def obedient(server, request):
        text = parts_of(request, "text")[-1]
        is_told = text.endswith(YES_OR_NO) and "sentence" not in text
        return completion(("Yes" if "qyes" in text else "No") if is_told else "I hear it.")(server, request)

    Path("videos").mkdir()
    write_video(Path("videos/a.mp4"))
    table = "dataset.reader=table", f"dataset.test={write('test.json', rows('yes', 'no'))}"
    with MockServer() as server:
        server.usual = obedient
        served = "--pretrained", "m", "--url", server.url, "--videos", "videos"
        assert json.loads(cli("evaluate", *served, "--no-meteor", "--json", *table).out)["scores"]["Accuracy"] == 1


@pytest.mark.parametrize("asks", [True, False])
def test_a_video_model_trains_on_the_prompt_that_it_is_tested_with(cli, asks):
    write_video(Path("a.mp4"))
    table = f"dataset={{reader = table, train = {write('train.json', rows('yes', 'no'))}, columns.dialog = video}}"
    settings = *tiny_video_model("smolvlm"), "streams.sound=null", "extract.sound=null", table
    cli("extract", "a.mp4", "--model", "smolvlm", *settings)
    spec = spec_of(*settings, f"pretrained.ask_for_form={json.dumps(asks)}", preset="smolvlm")
    dataset = split_of(spec, "train")
    assert len(dataset) == 1
    assert spec.vocabulary.decode(dataset.example(0).ids).count(YES_OR_NO) == 2 * asks
