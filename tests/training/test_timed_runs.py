"""Runs whose questions have times: nothing later reaches them in training, evaluating or chat."""

import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

import avdialog
from avdialog import UserError
from avdialog.data.dataset import DialogDataset
from avdialog.data.store import Source
from avdialog.extract.extraction import Extraction
from avdialog.extract.sound import Speech
from avdialog.extract.stretches import open_store
from avdialog.published import dataset_class
from tests.helpers import QUICK, TRAIN_FILE, chat_backbone, metrics_of, read, spec_of, split_of, write
from tests.inference.test_chat import TINY, filmed, filmed_once  # noqa: F401
from tests.media import tiny_encoder, tiny_whisper
from tests.video_models import tiny_video_model

WIDTHS = ["streams.appearance.width=16", "streams.motion.width=32", "streams.sound.width=16"]
TIMED = ["dataset.train=timed.json", "dataset.val=null", "dataset.test=timed.json", "dataset.allow_overlap=true"]
RATE = 22050


def write_twin(path, seconds, seed):
    """A lossless video of noise. All are the same for three seconds, and then go on by their own seed."""
    shared, own = np.random.default_rng(0), np.random.default_rng(seed)
    with av.open(str(Path(path).resolve()), "w") as file:
        picture = file.add_stream("ffv1", 4, width=32, height=32)
        sound = file.add_stream("pcm_s16le", RATE, layout="mono")
        for index in range(4 * seconds):
            rng = shared if index < 12 else own
            frame = av.VideoFrame.from_ndarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8), format="rgb24")
            frame.pts, frame.time_base = index, Fraction(1, 4)
            file.mux(picture.encode(frame))
            if index % 4 == 0:
                second = av.AudioFrame.from_ndarray(rng.integers(-9000, 9000, (1, RATE), np.int16), "s16", "mono")
                second.sample_rate, second.pts = RATE, index // 4 * RATE
                file.mux(sound.encode(second))
        file.mux(picture.encode())


def write_dialogs(*turns, videos=("one", "two")):
    turns = [{"question": f"what is {number} ?", "answer": "noise ."} | times for number, times in enumerate(turns)]
    write("timed.json", {"dialogs": [{"image_id": video, "dialog": turns} for video in videos]})


@pytest.fixture
def twins(filmed, monkeypatch):  # noqa: F811
    Path("twins").mkdir()
    write_twin("twins/one.mkv", 4, seed=1)
    write_twin("twins/two.mkv", 7, seed=2)
    write_dialogs({"time": 1.3}, {"time": 3}, {"start": 1, "end": 3}, {"time": 4})
    # A transcript that tells any two sounds apart.
    monkeypatch.setattr(Speech, "encode", lambda _, inputs: [f"{features.sum():.3f}" for features, _ in inputs])


def same_input(first, second):
    arrays = zip([*first.streams, first.rotary], [*second.streams, second.rotary], strict=True)
    return first.ids == second.ids and all(np.array_equal(*pair) for pair in arrays)


def every_extractor():
    tiny_encoder("videomae"), tiny_encoder("sam")
    return "mixer", [
        *TINY,
        *WIDTHS,
        "extract.clips={kind = clips, model = videomae, size = 32, frames = 4}",
        "extract.objects={kind = objects, model = sam, points = 2}",
        f"extract.transcript={{kind = speech, model = {tiny_whisper('talks', 'hello')}}}",
        "streams.clips.width=16",
        "streams.objects={width = 16, timed = false, optional = true}",
        "dataset.transcripts=true",
        "input.caption=cap",
    ]


def tower(family):
    return lambda: ("smolvlm", [*tiny_video_model(family), "streams.sound=null", "extract.sound=null"])


@pytest.mark.parametrize("window", ["null", 2])
@pytest.mark.parametrize("make", [every_extractor, tower("smolvlm"), tower("qwen2_5_vl")])
def test_videos_that_differ_only_after_a_question_give_the_same_input(twins, cli, make, window):
    preset, overrides = make()
    overrides += [*TIMED, f"input.window={window}", "dataset.features=made"]
    cli("extract", "twins", "--model", preset, *overrides)
    spec = spec_of(*overrides, preset=preset)
    source = Source(spec.settings, "train")
    dataset = DialogDataset(open_store(source), spec.layout, source.task)
    assert len(dataset) == 8  # no two turns share a video in one pass
    same = [same_input(dataset.example(turn), dataset.example(4 + turn)) for turn in range(4)]
    assert same == [True, True, True, False]
    assert not same_input(dataset.example(0), dataset.example(1))


@pytest.mark.parametrize("features", [None, "data/features"])
def test_a_conversation_at_the_same_times_gives_the_answers_and_spans_of_evaluate(twins, cli, features):
    cli("extract", "twins", *TINY)
    cli("evaluate", "--out", "out", "--no-meteor", "dataset.test=timed.json", "input.window=2")
    evaluated = read("out/details.json")["asked"]
    assistant = avdialog.load_run("models/mixer", ["input.window=2"], features=features)
    said = []
    for dialog in read("timed.json")["dialogs"]:
        chat = assistant.open(f"twins/{dialog['image_id']}.mkv")
        for turn in dialog["dialog"]:
            answer = chat.ask(turn["question"], **{key: turn.get(key) for key in ("time", "start", "end")})
            chat.history[-1] = chat.history[-1]._replace(answer=turn["answer"])
            said.append([answer.text, list(answer.span)])
    assert said == [each[2:4] for each in evaluated]
    assert said[:3] == said[4:7] and len({text for text, _ in said}) > 3
    assert 2 <= said[3][1][0] < said[3][1][1] <= 4  # in the seconds of the whole video


def test_a_run_that_was_trained_on_windows_says_so_in_chat_and_on_its_card(twins, cli):
    cli("extract", "twins", *TINY)
    record = read("models/mixer/run.json")
    record["settings"]["input"]["window"] = 1.5
    write("models/mixer/run.json", record)
    chat = avdialog.load_run("models/mixer").open("twins/one.mkv")
    chat.ask("what ?", time=3)
    assert not any("windows" in warning for warning in chat.warnings)
    chat.ask("what ?")
    assert any("trained on windows of 1.5 seconds, and is given 4" in warning for warning in chat.warnings)
    assert "gets the 1.5 seconds before it" in (avdialog.export("models/mixer", "shared") / "README.md").read_text()


def test_only_the_first_answers_get_a_span_for_the_report(twins, cli, monkeypatch):
    monkeypatch.setattr("avdialog.inference.stream_loader.SPANS_IN_REPORT", 3)
    cli("extract", "twins", *TINY)
    cli("evaluate", "--out", "out", "--no-meteor", "dataset.test=timed.json")
    assert [bool(each[3]) for each in read("out/details.json")["asked"]] == [True] * 3 + [False] * 5


@pytest.mark.slow
def test_stretches_are_extracted_once_and_then_need_no_video(twins, cli, monkeypatch):
    cli("extract", "twins", *TINY)
    train = "train", "--model", "mixer", *QUICK, *WIDTHS, *TINY, *TIMED, "train.max_steps=1"
    shutil.move("twins", "moved")
    assert "which is not at" in cli.refuses(*train, "--tag", "a")
    cli("extract", "moved", *TINY)
    cli("check", "--model", "mixer", *QUICK, *WIDTHS, *TINY, *TIMED)
    assert not Path("processed/avsd/stretches").exists()
    cli(*train, "--tag", "a")

    shutil.rmtree("moved")
    monkeypatch.delattr(Extraction, "extract_stretches")
    write_dialogs({"time": 3, "question": "another ?"})
    cli(*train, "--tag", "b", "train.objective=dpo")
    write_dialogs({"time": "1:00"})
    assert "one lasts 0:04, and a question's time, 1:00, lies far past" in cli.refuses(*train, "--tag", "c")


def test_a_learned_span_is_counted_in_its_stretch_and_given_in_the_videos_seconds(twins, cli):
    cli("extract", "twins", *TINY)
    write_dialogs({"time": 4, "reason": [{"timestamp": [3, 4]}]})
    overrides = *QUICK, *WIDTHS, *TINY, *TIMED, "input.window=2", "train.spans=true", "train.span_shift=0"
    cli("train", "--model", "mixer", "--tag", "a", *overrides, "train.epochs=25", "optim.lr=0.03")
    cli("evaluate", "--run", "models/a", "--out", "out", "--no-meteor", "--no-report")
    assert read("out/scores.json")["scores"]["IoU-1"] > 0.8


def test_a_span_can_be_rewarded(twins, cli):
    cli("extract", "twins", *TINY)
    write_dialogs({"time": 4, "reason": [{"timestamp": [3, 4]}]})
    overrides = *QUICK, *WIDTHS, *TINY, *TIMED, "input.window=2", "train.objective=grpo", "rewards.IoU=IoU"
    cli("train", "--model", "mixer", "--tag", "a", *overrides, "train.max_steps=1", "grpo.group_size=2")
    (reward,) = (value for name, value in metrics_of("a")[0].items() if name.endswith("IoU"))
    assert 0 < reward <= 1  # a span that was counted from its stretch's start could not reach second 3


def test_what_reads_only_whole_videos_refuses_times(twins, cli):
    cli(
        "extract",
        "twins",
        "--streams",
        "transcript",
        f"extract.transcript={{kind = speech, model = {tiny_whisper('talks', 'hello')}}}",
    )
    baseline = "evaluate", "--pretrained", "llava", "--videos", "twins", "dataset.test=timed.json"
    assert "would tell of what follows" in cli.refuses(*baseline, "dataset.transcripts=true", "extract.transcript=null")
    source = Source(avdialog.load_settings("mixer", TIMED), "train")
    with pytest.raises(UserError, match="gives whole videos"):
        dataset_class._turns(source, tokenizer=None)


def test_a_chats_answers_score_against_it_although_only_its_last_turn_has_a_time(workspace, cli):
    chat = [{"role": role, "content": text} for text in ("one", "two") for role in ("user", "assistant")]
    write("chats.json", [{"video": video, "time": 3, "messages": chat} for video in "ab"])
    cli("train", "--tag", "a", *QUICK, "streams=null", "train.max_steps=1")
    cli("evaluate", "--out", "out", "--no-meteor", "--no-report", "dataset.reader=table", "dataset.test=chats.json")
    assert len(avdialog.score("out/answers.json", "chats.json", meteor=False).items) == 2


def test_a_window_is_refused_where_no_time_is_found(trained, cli):
    assert "has a time" in cli.refuses("train", "--tag", "a", *QUICK, "input.window=5")
    assert "dataset.columns.time" in cli.refuses("evaluate", "input.window=5")


def foreign_rows(times, *overrides):
    """The rows that each question is given of ten that another program made, each holding its own number."""
    Path("numbered/rows").mkdir(parents=True, exist_ok=True)
    np.save("numbered/rows/one.npy", np.arange(10.0)[:, None])
    write_dialogs(*times, videos=["one"])
    absent = [f"streams.{name}=null" for name in avdialog.load_settings("mixer").streams]
    spec = spec_of(*absent, "streams.rows.width=1", "dataset.features=numbered", *TIMED, *overrides)
    dataset = split_of(spec, "train")
    return [dataset.example(index).streams[0].ravel().tolist() for index in range(len(dataset))]


def test_another_programs_rows_are_those_that_have_ended_by_the_question(workspace):
    times = [{"time": 0.3}, {"time": 1.7}, {"start": 1, "end": 2}, {"time": 6}]
    expected = [[], [0, 1, 2], [2, 3], [6, 7, 8, 9]]
    assert foreign_rows(times, "streams.rows.row_seconds=0.5", "input.window=2") == expected
    Path("seconds.csv").write_text("video,seconds\none,5\n")
    assert foreign_rows(times, "dataset.durations=seconds.csv", "input.window=2") == expected
    with pytest.raises(UserError, match="do not say when their rows are"):
        foreign_rows(times)
    with pytest.raises(UserError, match="no order in time"):
        foreign_rows(times, "streams.rows.row_seconds=0.5", "streams.rows.timed=false")


def test_one_pass_joins_only_turns_that_are_asked_at_one_time_with_all_their_history(workspace):
    backbone = chat_backbone("llama")
    write_dialogs(*({"time": time} for time in (1, 1, 5, 5, 2, 2)), videos=["one"])
    dataset = split_of(spec_of(*backbone, "streams=null", *TIMED), "train")
    assert [turns for _, turns in dataset.items] == [[0, 1], [2, 3], [4], [5]]
    assert [turn.time for turn in dataset.question(3)[0].dialog.turns] == [1, 1, 2, 2]


def test_a_run_that_sees_few_frames_of_a_long_stretch_says_so(twins, cli, monkeypatch):
    monkeypatch.setattr("avdialog.dialog.time.SPARSE_SECONDS", 1.6)
    cli("extract", "twins", *TINY)
    cli("evaluate", "--out", "out", "--no-meteor", "--no-report", "dataset.test=timed.json", "input.rows=2")
    assert "|sparse-frames:2|" in read("out/scores.json")["signature"]
    chat = avdialog.load_run("models/mixer", ["input.rows=2"]).open("twins/two.mkv")
    chat.ask("what ?", time=1)
    assert not chat.warnings
    chat.ask("what ?", time=6)
    assert "sees only 2 frames of 0:06" in chat.warnings[0]


@pytest.mark.parametrize("decoder_only", [False, True])
def test_the_history_is_dropped_from_that_share_of_training_examples_and_from_no_other(workspace, decoder_only):
    backbone = chat_backbone("llama") if decoder_only else []
    spec = spec_of(*backbone, "input.history_drop_rate=0.3")
    training, validation = split_of(spec, "train"), split_of(spec, "val")
    assert len(training) == sum(len(dialog["dialog"]) for dialog in read(TRAIN_FILE)["dialogs"])

    def lengths(dataset, index):
        return [len(dataset.example(index, np.random.default_rng(seed)).ids) for seed in range(200)]

    drawn = lengths(training, 2)
    assert len(set(drawn)) == 2 and max(drawn) == training.lengths[2]
    assert 40 < drawn.count(min(drawn)) < 80
    assert set(lengths(validation, len(validation) - 1)) == {validation.lengths[-1]}
