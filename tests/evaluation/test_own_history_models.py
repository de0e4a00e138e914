"""Evaluating runs and a served model on their own history, against conversations with them."""

import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

import avdialog
from avdialog.config.load import with_benchmark
from avdialog.data.store import StreamMedia
from avdialog.dialog.time import Stretch
from avdialog.evaluation.answering import agenda_of, answer_agenda
from avdialog.evaluation.folder import split_name
from avdialog.inference.generator import Generator
from avdialog.inference.stream_loader import questions_of
from avdialog.tasks import get_task
from tests.helpers import QUICK, chat_backbone, lines_of, logged, read, spec_of, split_of, write
from tests.inference.test_prefixes import without_sharing
from tests.media import tiny_llava, write_video
from tests.mock_server import MockServer, completion, parts_of, question_of, status
from tests.runtime import distributed_worker
from tests.runtime.test_distributed import launch, torchrun
from tests.video_models import tiny_video_model

VAL_FILE = "data/raw/valid_set4DSTC7-AVSD.json"


def in_conversation(run, dialogs, *overrides):
    """For each dialog, the answers to its questions when they are asked one by one."""
    assistant = avdialog.load_run(run, overrides, features="data/features")
    answers = []
    for dialog in dialogs:
        chat = assistant.open(dialog["image_id"], caption=dialog["caption"], summary=dialog["summary"])
        answers.append([chat.ask(turn["question"]).text for turn in dialog["dialog"]])
    return answers


def last_answers(folder):
    return [dialog["dialog"][-1]["answer"] for dialog in read(Path(folder, "answers.json"))["dialogs"]]


@pytest.mark.slow
def test_a_run_answers_as_in_a_conversation_and_its_file_scores_the_same(trained, cli):
    cli("evaluate", "--no-meteor", "decode.history=own", "decode.batch_size=5")
    folder = trained / "dstc7-own"
    answers = read(folder / "answers.json")["dialogs"]
    dialogs = read("data/raw/test_set4DSTC7-AVSD.json")["dialogs"]
    conversations = in_conversation(trained, dialogs)
    assert last_answers(folder) == [each[-1] for each in conversations]
    assert [each["dialog"][:-1] for each in answers] == [each["dialog"][:-1] for each in dialogs]

    record = read(folder / "scores.json")
    assert "|history:own|" in record["signature"] and record["split"] == "dstc7-own"
    scored = avdialog.score(folder / "answers.json", record["references"]["file"], meteor=False)
    assert scored.scores == record["scores"]

    histories = read(folder / "details.json")["histories"]
    assert histories == {str(index): said[:-1] for index, said in enumerate(conversations) if said[:-1]}

    trace = read(folder / "details.json")["traces"][1]
    (place,) = [index for index, dialog in enumerate(dialogs) if dialog["image_id"] == trace[0]]
    traced = "".join(cell[0] for _, is_stream, cells in trace[5] if not is_stream for cell in cells)
    assert conversations[place][-2] in traced and dialogs[place]["dialog"][-2]["answer"] not in traced


@pytest.mark.slow
def test_two_processes_share_the_dialogs_and_answer_as_one(trained, cli):
    evaluate = ["evaluate", "--no-meteor", "--no-report", "decode.history=own", "decode.beams=1", "--out"]
    launch(torchrun, distributed_worker.__file__, write("jobs.json", {"own": ["command", [*evaluate, "two"]]}))
    cli(*evaluate, "one")
    assert last_answers("two") == last_answers("one")
    first, second = (torch.load(f"results{rank}.pt")["own"]["answered"] for rank in (0, 1))
    assert len(set(first)) == len(set(second)) == 7 and set(first).isdisjoint(second)
    assert len(first + second) == sum(len(dialog["dialog"]) for dialog in read("one/answers.json")["dialogs"])


def test_a_decoder_only_run_validates_and_evaluates_as_in_a_conversation(workspace, cli):
    own = ["decode.history=own", "dataset.max_val_examples=4", "train.samples=4", "decode.batch_size=2"]
    cli("train", "--tag", "a", *QUICK, *chat_backbone("llama"), "train.max_steps=1", "train.select_by=ROUGE_L", *own)
    (expected,) = in_conversation("models/a", read(VAL_FILE)["dialogs"][:1])
    assert [sample["answer"] for sample in logged("a")[-1]["samples"]] == expected[:4]

    evaluate = ["evaluate", "--split", "val", "--no-meteor", "--no-report"]
    cli(*evaluate)
    cli(*evaluate, "decode.history=gold")
    assert last_answers("models/a/val-own") == expected[:4] != last_answers("models/a/val")
    assert logged("a")[-1]["val/ROUGE_L"] == read("models/a/val-own/scores.json")["scores"]["ROUGE_L"]


def test_no_dialogs_prompt_is_computed_again(workspace):
    own = ["decode.history=own", "decode.batch_size=6", "decode.max_length=3", "decode.beams=1"]
    spec = spec_of(*chat_backbone("qwen3"), *own)
    model = spec.build().double()
    asked = questions_of(split_of(spec, "test"), spec.settings)
    agenda = agenda_of(asked, spec.settings)

    def answers(generator):
        return answer_agenda(generator.answer, agenda, lambda: 6, Accelerator(cpu=True))

    expected = answers(without_sharing(model, spec.settings))
    computed = []  # the prompts' tokens that pass the model
    collate = spec.layout.collate
    spec.layout.collate = lambda examples: computed.extend(len(each.ids) for each in examples) or collate(examples)
    generator = Generator(model, spec.settings)
    assert generator.dialogs_at_once == 6 < len(agenda.dialogs) < len(agenda.questions)
    assert answers(generator).answers == expected.answers
    assert sum(computed) == sum(len(generator.example(question).ids) for question in expected.questions)
    assert len(generator.prefixes.slots) == 6


def test_open_turns_and_those_with_options_are_answered_side_by_side(workspace):
    spec = spec_of("decode.max_length=3")
    first, second = questions_of(split_of(spec), spec.settings).questions[:2]
    with_options = second.dialog.with_last(second.dialog.last._replace(options=("yes", "no")))
    questions = [first, replace(second, dialog=with_options)]
    generator = Generator(spec.build().eval(), spec.settings)
    assert generator.answer(questions) == [generator.answer([question])[0] for question in questions]


def test_spans_are_in_the_whole_videos_seconds(workspace):
    spec = spec_of("decode.max_length=3")
    dataset = split_of(spec)
    question = questions_of(dataset, spec.settings).questions[0]
    timeline = dataset.timeline(question.dialog.video)
    rows = dict(zip(spec.settings.streams, question.media.streams(), strict=True))
    media = [StreamMedia(rows, Stretch(start, start + timeline.duration), timeline) for start in (0, 100)]
    generator = Generator(spec.build().eval(), spec.settings)
    early, late = (generator.answer([replace(question, media=each, wants_span=True)])[0] for each in media)
    assert late.span == pytest.approx([100 + second for second in early.span])


# A served model, which answers with the question and its earlier answers.


def echo(server, request):
    earlier = [message["content"] for message in request["messages"] if message["role"] == "assistant"]
    return completion(f"{question_of(request)[:-1]}({' '.join(earlier)})")(server, request)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    Path("videos").mkdir()
    for video in "vw":
        write_video(Path(f"videos/{video}.mp4"))
    write_dialogs({"v": "abc", "w": "de"})
    with MockServer() as running:
        running.usual = echo
        yield running


def write_dialogs(questions, **times):
    dialogs = []
    for video, texts in questions.items():
        turns = [{"question": f"{text}?", "answer": "gold", **times} for text in texts]
        dialogs.append({"image_id": video, "dialog": turns})
    write("test.json", {"dialogs": dialogs})


@pytest.fixture
def command(server):
    model = ["--pretrained", "m", "--url", server.url, "--videos", "videos", "pretrained.sound=none"]
    return ["evaluate", "--no-report", "--no-meteor", *model, "dataset.test=test.json"]


def folder_of(pattern):
    (folder,) = Path("models/pretrained-m-served").glob(pattern)
    return folder


def test_a_served_model_is_sent_what_a_conversation_sends(cli, server, command):
    cli(*command, "decode.history=own", "dataset.test_turns=last")
    evaluated = sorted(server.requests, key=question_of)
    assert last_answers(folder_of("test-own-*")) == ["c(a() b(a()))", "e(d())"]
    assert read(folder_of("test-own-*") / "scores.json")["tokens"]["reply"] == 5 * 2

    server.requests.clear()
    assistant = avdialog.load_pretrained("m", ["pretrained.sound=none"], url=server.url)
    for video, questions in {"v": "abc", "w": "de"}.items():
        chat = assistant.open(f"videos/{video}.mp4")
        for question in questions:
            chat.ask(f"{question}?")
    assert evaluated == server.requests


def test_history_is_a_baselines_column_and_scored_items_keep_the_right_one(cli, command):
    cli(*command)
    cli(*command, "decode.history=own")
    own = folder_of("test-own-*")
    gold = folder_of(own.name.replace("-own", ""))
    records = [read(folder / "scores.json") for folder in (gold, own)]
    assert records[0]["asked_with"] == records[1]["asked_with"]
    assert ["history:own" in record["signature"] for record in records] == [False, True]
    assert "window" not in records[1]["signature"]
    assert [line["answer"] for line in lines_of(own / "questions.jsonl")][:2] == ["a()", "b(a())"]
    assert ["a?", "gold"] in read(own / "details.json")["scores"]["items"][1][10]


def test_dialogs_are_sent_side_by_side(cli, server, command):
    both = threading.Barrier(2, timeout=20)

    def when_both_wait(server, request):
        both.wait()
        return echo(server, request)

    server.script = {"b?": [when_both_wait], "e?": [when_both_wait]}
    cli(*command, "decode.history=own", "pretrained.retries=0")
    assert last_answers(folder_of("test-own-*"))[-1] == "e(d())"


def test_the_report_of_the_other_history_is_drawn_again(cli, command):
    cli(*[argument for argument in command if argument != "--no-report"])
    report = folder_of("test-*") / "report.html"
    before = report.read_text()
    cli(*command, "decode.history=own")
    assert report.read_text() != before


def test_a_benchmarks_own_protocol_has_the_plain_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config").mkdir()
    Path("config/mine.conf").write_text("mine { dataset.test = test.json, decode.history = own }")
    task = get_task(with_benchmark(avdialog.load_settings("pretrained"), "mine").dataset, "test")
    assert [split_name(task, {}, history) for history in ("own", "gold", None)] == ["mine", "mine-gold", "mine"]


def test_single_questions_have_one_protocol(cli, command):
    write_dialogs({"v": "a", "w": "d"})
    cli(*command)
    cli(*command, "decode.history=own")
    assert "history" not in read(folder_of("test-*") / "scores.json")["signature"]
    assert not (folder_of("test-*") / "earlier").exists()


@pytest.mark.parametrize(("window", "caveat"), [("null", "|window:all|"), ("1.5", "|window:1.5s|")])
def test_the_signature_of_timed_questions_has_the_window(cli, command, window, caveat):
    write_dialogs({"v": "a"}, time=2)
    cli(*command, f"input.window={window}")
    assert caveat in read(folder_of("test-*") / "scores.json")["signature"]


def test_a_failed_turn_is_never_scored_and_nor_is_the_rest_of_its_dialog(cli, server, command):
    own = [*command, "decode.history=own", "pretrained.retries=0"]
    server.script["b?"] = [status(500), status(500)]
    assert "2 of 5 questions got no answer" in cli.refuses(*own)
    cli(*own, "pretrained.skip_unanswered=true")
    assert last_answers(folder_of("test-*")) == ["a()", "d()", "e(d())"]
    assert read(folder_of("test-*") / "scores.json")["dialogs"] == {"total": 2, "unanswered": 1}
    cli(*own)
    assert last_answers(folder_of("test-*"))[:3] == ["a()", "b(a())", "c(a() b(a()))"]
    assert server.asked == {"a?": 1, "b?": 3, "c?": 1, "d?": 1, "e?": 1}


def test_no_blind_test_tells_a_reference_or_shows_an_earlier_turn_what_it_takes_away(cli, server, command):
    cli(*command, "decode.history=own", "dataset.test_turns=last", "--blind")
    assert "gold" not in str([parts_of(request, "text") for request in server.requests])
    assert sorted(question_of(each) for each in server.requests if not parts_of(each, "image_url")) == [
        f"{question}?" for question in "abcde"
    ]
    assert "no history" in read(folder_of("test-*") / "scores.json")["blind"]["tests"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_a_pretrained_model_answers_each_turn_at_its_time_as_in_a_conversation(tmp_path, monkeypatch, cli, name):
    monkeypatch.chdir(tmp_path)
    tiny_video_model(name) if name == "smolvlm" else tiny_llava()
    Path("videos").mkdir()
    write_video(Path("videos/v.mp4"))
    asked = {1: "What is it?", 2: "It is a red circle?", 2.5: "What?"}
    turns = [{"question": question, "answer": "red", "time": time} for time, question in asked.items()]
    write("test.json", {"dialogs": [{"image_id": "v", "dialog": turns}]})
    overrides = ["extract.transcript=null", "decode.max_length=4", "decode.beams=1", "input.window=1"]

    evaluate = ["evaluate", "--pretrained", name, "--videos", "videos", "--no-meteor", "--no-report", *overrides]
    cli(*evaluate, "dataset.test=test.json", "decode.history=own", "--out", "own")
    chat = avdialog.load_pretrained(name, overrides).open("videos/v.mp4")
    assert last_answers("own") == [chat.ask(question, time=time).text for time, question in asked.items()]
