import base64
import io
import json
import os
import signal
import threading
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import avdialog
from avdialog import load_settings
from avdialog.cli.main import run
from avdialog.inference.answerers.answerer import ModelChoice, baseline_identity
from tests.helpers import read, write
from tests.media import tiny_whisper, tone, write_video
from tests.mock_server import TRIAL, MockServer, completion, parts_of, question_of, stall, status

ROWS = [
    {"video": video, "question": f"q{number}?", "options": ["rain", "wind", "a dog"], "answer": answer}
    for number, (video, answer) in enumerate([("loud", "A"), ("loud", "A"), ("silent", "B"), ("long", "A")])
]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    write_video(folder / "loud.mp4", sound=tone(3, 48000)[None])
    write_video(folder / "silent.mp4")
    write_video(folder / "long.mp4", times=np.arange(40), sound=tone(40, 48000, 880)[None])
    return folder


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    write("test.json", ROWS)
    with MockServer() as running:
        yield running


@pytest.fixture
def command(server, videos):
    table = "dataset.reader=table", "dataset.test=test.json"
    return ["evaluate", "--pretrained", "org/m:7b", "--url", server.url, "--videos", str(videos), "--no-report", *table]


def scores(cli, *command):
    return json.loads(cli(*command, "--json").out)


def sound_of(request):
    (part,) = parts_of(request, "input_audio")
    with wave.open(io.BytesIO(base64.b64decode(part["data"]))) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32767, file.getframerate()


def test_it_is_sent_frames_the_whole_sound_and_lettered_options(cli, server, command):
    summary = scores(cli, *command, "pretrained.frames=3", "pretrained.frame_size=32")
    assert summary["scores"]["Accuracy"] == 0.75 and "|choices:letter|avdialog" in summary["signature"]
    assert summary["tokens"] == {"prompt": 3 * 410 + 310, "reply": 8}

    requests = {question_of(request): request for request in server.requests}
    first = requests["q0?"]
    assert (first["model"], first["temperature"], first["max_completion_tokens"]) == ("org/m:7b", 0, 512)
    assert parts_of(first, "text") == ["q0?\nA. rain\nB. wind\nC. a dog\nReply with the letter of the right option."]
    frames = [
        Image.open(io.BytesIO(base64.b64decode(part["url"].partition(",")[2]))) for part in parts_of(first, "image_url")
    ]
    assert [frame.size for frame in frames] == [(32, 24)] * 3
    assert np.mean(frames[0]) < np.mean(frames[1]) < np.mean(frames[2])
    samples, rate = sound_of(requests["q3?"])
    assert len(samples) / rate == pytest.approx(40, abs=0.1)
    assert np.abs(np.fft.rfft(samples[-2 * rate : -rate])).argmax() == 880
    assert not parts_of(requests["q2?"], "input_audio")


def test_the_transcript_or_nothing_can_stand_in_for_the_sound(cli, server, command):
    cli(*command, "pretrained.sound=none")
    assert "Heard" not in str(server.requests)
    whisper = tiny_whisper("whisper", "hello")
    cli(*command, "pretrained.sound=transcript", f"extract.transcript.model={whisper}")
    assert 'Heard in the video: "hello' in str(server.requests) and "input_audio" not in str(server.requests)
    rows = avdialog.table().rows
    assert len(rows) == 2 and "m:7b (served, sound=none)" in rows


def test_requests_run_side_by_side(cli, server, command):
    together = threading.Barrier(4, timeout=60)

    def when_all_have_come(*arguments):
        together.wait()
        return completion("A")(*arguments)

    server.usual = when_all_have_come
    assert scores(cli, *command, "pretrained.requests=4", "pretrained.retries=0")["scores"]["Accuracy"] == 0.75


def test_rate_limits_errors_and_time_outs_are_tried_again(cli, server, command):
    server.script = {"q0?": [status(429), status(429)], "q1?": [stall], "q3?": [status(503)]}
    assert scores(cli, *command, "pretrained.timeout=3")["scores"]["Accuracy"] == 0.75
    assert server.asked == {"q0?": 3, "q1?": 2, "q2?": 1, "q3?": 2}


def test_an_answer_that_could_not_be_had_is_not_scored_and_nothing_is_paid_twice(cli, server, command):
    server.script = {"q1?": [status(429)] * 4}
    message = cli.refuses(*command, "pretrained.retries=1")
    assert "1 of 4 questions got no answer: error 429" in message and not list(Path().rglob("scores.json"))

    without = scores(cli, *command, "pretrained.retries=1", "pretrained.skip_unanswered=true")
    assert without["scores"]["Accuracy"] == pytest.approx(2 / 3) and "|n:3|" in without["signature"]
    assert "unanswered:1:not-comparable" in without["signature"]

    whole = scores(cli, *command)
    assert whole["scores"]["Accuracy"] == 0.75 and whole["tokens"]["reply"] == 8
    assert server.asked == {"q0?": 1, "q1?": 5, "q2?": 1, "q3?": 1}


def test_ctrl_c_keeps_the_requests_that_were_running(cli, server, command, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def interrupting(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        return completion("A")(*arguments)

    server.script = {"q1?": [interrupting]}
    assert run([*command, "pretrained.requests=1"]) == 130
    cli(*command)
    assert set(server.asked.values()) == {1}


def test_ctrl_c_ends_the_wait_for_a_retry(server, command, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def limited(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return status(429)(*arguments)

    server.retry_after_ms = 30_000
    server.script = {"q0?": [limited]}
    assert run([*command, "pretrained.requests=1"]) == 130 and server.asked == {"q0?": 1}


def test_a_refusal_and_an_empty_reply_are_counted(cli, server, command):
    server.script = {"q0?": [completion(None, refusal="I cannot help.")], "q1?": [completion("")]}
    printed = cli(*command)
    assert "2 of 4 replies could not be parsed" in printed.out and "|refused:1|empty:1|" in printed.out
    (answers,) = Path().rglob("answers.json")
    assert read(answers) == {"0": "I cannot help.", "1": "", "2": "A", "3": "A"}


def test_a_reply_that_is_cut_off_is_asked_for_again_with_more_room(cli, server, command):
    reasoning = completion("<think>rain or", "length")
    server.script = {"q0?": [reasoning, reasoning], "q1?": [completion("A. rain, rain", "length")] * 2}
    server.script["q3?"] = [completion("A, as", "length"), status(400), status(400)]
    printed = cli(*command, "--json")
    summary = json.loads(printed.out)
    assert summary["scores"]["Accuracy"] == 0.75 and "|answers-cut:2|" in summary["signature"]
    assert "2 of 4 answers did not end" in printed.err
    rooms = [request["max_completion_tokens"] for request in server.requests if question_of(request) == "q0?"]
    assert rooms == [512, 4096, 32768] and server.asked == {"q0?": 3, "q1?": 2, "q2?": 1, "q3?": 3}
    assert summary["tokens"]["reply"] == 2 * 7


def test_a_reply_that_never_reaches_its_answer_is_not_scored(cli, server, command):
    server.script = {"q1?": [completion("", "length")]}
    assert "cut off before its answer" in cli.refuses(*command, "decode.max_length=48")
    assert scores(cli, *command, "decode.max_length=48")["scores"]["Accuracy"] == 0.75
    assert server.asked == {"q0?": 1, "q1?": 2, "q2?": 1, "q3?": 1}


@pytest.mark.parametrize(
    ("takes", "cause", "remedy"),
    [
        ("image_url", "drops the sound", "pretrained.sound=none"),
        ("input_audio", "drops pictures", "pretrained.frames=0"),
    ],
)
def test_a_server_that_drops_media_is_refused_unless_it_is_asked_without(cli, server, command, takes, cause, remedy):
    server.takes = {takes}
    message = cli.refuses(*command)
    assert cause in message and remedy in message and not server.requests
    with pytest.raises(avdialog.UserError, match=cause):
        avdialog.load_pretrained("m", url=server.url)
    cli(*command, remedy)
    sent = {kind for kind in ("image_url", "input_audio") for request in server.requests if parts_of(request, kind)}
    assert sent == {takes}


def test_a_real_request_that_does_not_fit_is_never_scored(cli, server, command):
    server.most_parts = 3
    message = cli.refuses(*command, "pretrained.frames=3")
    assert "3 of 4 questions got no answer: the server drops pictures" in message and "OLLAMA_CONTEXT" in message
    assert server.asked == {"q2?": 1}  # the silent video's
    assert scores(cli, *command, "pretrained.frames=2")["scores"]["Accuracy"] == 0.75


def test_a_model_of_text_alone_is_a_blind_baseline(cli, server, command):
    server.objection = lambda request: not isinstance(request["messages"][0]["content"], str) and "text only"
    message = cli.refuses(*command)
    assert "text only" in message and "pretrained.frames=0" in message and "pretrained.sound=none" in message
    assert scores(cli, *command, "pretrained.frames=0", "pretrained.sound=none")["scores"]["Accuracy"] == 0.75


def test_a_model_that_needs_sound_passes_the_trial(server):
    server.objection = lambda request: not parts_of(request, "input_audio") and "It requires audio."
    assert avdialog.load_pretrained("m", ["pretrained.frames=0"], url=server.url)


def test_a_server_need_not_hear_to_be_asked_about_pictures(cli, server):
    server.takes = {"image_url"}
    Image.new("RGB", (8, 8)).save("loud.png")
    table = "dataset.reader=table", f"dataset.test={write('test.json', ROWS[:2])}"
    summary = scores(cli, "evaluate", "--pretrained", "m", "--url", server.url, "--videos", ".", "--blind", *table)
    assert list(summary["blind"]["tests"]) == ["no picture"]


def test_a_server_that_counts_no_tokens_is_marked(cli, server, command):
    server.counts_tokens = False
    assert "|media-not-confirmed|" in cli(*command).out


def test_a_server_that_is_down_stops_it_but_rejected_requests_do_not(cli, server, command):
    write("test.json", ROWS[:1] * 60 + ROWS[1:2])
    server.usual = status(503)
    assert "requests in a row failed" in cli.refuses(*command, "pretrained.retries=0") and len(server.requests) < 45
    server.usual = status(413)
    server.script = {"q1?": [completion("A")]}
    assert "|unanswered:60:" in cli(*command, "pretrained.skip_unanswered=true").out


def test_a_server_that_cannot_be_used_is_refused_before_any_question(cli, server, command):
    server.script = {TRIAL: [status(400, "audio input is not supported")] * 6}
    message = cli.refuses(*command)
    assert "audio input is not supported" in message and "pretrained.sound=transcript" in message
    assert "usually ends in /v1" in cli.refuses(*(word.removesuffix("/v1") for word in command))
    assert "must begin with http" in cli.refuses(*(word.removeprefix("http://") for word in command))
    assert not server.requests


def test_the_key_is_sent_and_written_nowhere(cli, server, command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    server.script = {"q1?": [status(401, "Bad key sk-secret")]}
    assert "Bad key $OPENAI_API_KEY" in cli.refuses(*command)
    cli(*(word for word in command if word != "--no-report"))
    assert server.keys == {"Bearer sk-secret"}
    assert not [path for path in Path("models").rglob("*.*") if path.is_file() and b"sk-secret" in path.read_bytes()]


def test_nothing_is_sent_without_url(cli, server, videos, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    cli.refuses("chat", "--pretrained", "./m", "--video", videos / "loud.mp4", "--question", "what?")
    assert not server.keys


def test_blind_tests_take_the_picture_or_the_sound_away(cli, server, command):
    def by_sound(server, request):
        return completion("A" if parts_of(request, "input_audio") else "C")(server, request)

    server.usual = by_sound
    tests = scores(cli, *command, "--blind")["blind"]["tests"]
    assert [tests[name]["Accuracy"]["score"] for name in ("no picture", "no sound", "no picture and sound")] == [
        0.75,
        0,
        0,
    ]
    assert "another video's sound" in tests
    assert sum(not parts_of(request, "image_url") for request in server.requests) == 8


def test_the_circular_protocol_needs_every_rotation_right(cli, server, command):
    def knows_rain(server, request):
        lines = parts_of(request, "text")[-1].splitlines()
        reply = "A" if "q1?" in lines else next(line[0] for line in lines if line.endswith(". rain"))
        return completion(reply)(server, request)

    server.usual = knows_rain
    summary = scores(cli, *command, "decode.choices=circular", "--out", "out")
    assert summary["scores"]["Accuracy"] == 0.5 and summary["replies"] == {"total": 12, "unparsed": 0}
    assert summary["floor"]["score"] == 0
    assert read("out/answers.json")["0"] == ["A", "C", "B"]
    again = scores(cli, "score", "out/answers.json", "--references", "test.json")
    assert (again["scores"], again["signature"]) == (summary["scores"], summary["signature"])
    assert "gives no likelihoods" in cli.refuses(*command, "decode.choices=likelihood")


def test_a_table_has_a_column_for_each_protocol(cli, server, command):
    cli(*command)
    cli(*command, "decode.choices=circular")
    results = avdialog.table().results
    scores = {
        name: [each["scores"]["Accuracy"] for each in column["systems"].values()] for name, column in results.items()
    }
    assert scores == {"test": [0.75], "test-circular": [0]}
    assert "75.0" in cli("compare", "models/pretrained-m_7b-served", "--on", "test").out


def test_a_chat_sends_its_history(cli, server, videos):
    server.usual = completion("A tone.")
    asking = "chat", "--pretrained", "m", "--url", server.url, "--video", videos / "loud.mp4", "--question", "what?"
    assert cli(*asking, "--question", "sure?").out == "A tone.\nA tone.\n"
    first, answer, second = server.requests[-1]["messages"]
    assert [part["type"] for part in first["content"]] == [*["image_url"] * 4, "input_audio", "text"]
    assert (answer["content"], second["content"]) == ("A tone.", [{"type": "text", "text": "sure?"}])
    server.usual = status(400, "too long")
    assert "No answer could be had" in cli.refuses(*asking)


def test_a_baseline_is_named_by_the_settings_that_were_given():
    settings = load_settings("pretrained", ["extract.video={kind = tower, size = 256}"])
    asked_with = baseline_identity(ModelChoice(settings, None, None, name="a"), "").asked_with
    assert asked_with == {"extract.video.kind": "tower", "extract.video.size": 256}
    settings = load_settings("pretrained", ["extract.transcript=null"])
    assert baseline_identity(ModelChoice(settings, name="a"), "").asked_with == {"extract.transcript": None}
