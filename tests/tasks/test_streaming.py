"""StreamingBench, OmniMMI and PhoStream: their files, their protocols, and evaluating a served model on them."""

import base64
import io
import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import avdialog
from avdialog import UserError
from avdialog.config.load import with_benchmark
from avdialog.data.extracted import read_record
from avdialog.files.videos import find_named, name_by_path
from avdialog.tasks import get_task
from avdialog.tasks.task import YES_OR_NO
from tests.helpers import read, write
from tests.media import tiny_encoder, write_video
from tests.mock_server import TRIAL, completion, parts_of

FRAME_SECONDS = 10
BITS = 12


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def streaming_entry(time="00:00:25", options=("A. rain", "B. wind", "C. a dog", "D. a bell"), video="v", **more):
    asked = {"task_type": "Sound", "question": "What is it?", "time_stamp": time, "answer": "B", "options": options}
    return {"time": "[0:01:00 - 0:02:00]", "questions": [asked | more], "video_path": f"./videos/{video}.mp4"}


def pho_entry(path, *asked):
    keys = "user_query", "response", "timestamp_question", "time_type"
    return {"video_path": path, "verified_responses": [dict(zip(keys, each, strict=True)) for each in asked]}


def task_of(benchmark, content):
    override = f"dataset.test={write('t.json', content)}"
    return get_task(with_benchmark(avdialog.load_settings("pretrained"), benchmark, [override]).dataset, "test")


# Protocols.


def protocol(settings):
    return settings.decode.history, settings.input.window, settings.input.history


def own_model():
    return avdialog.load_settings("mixer", ["decode.history=own", "input.window=10", "input.history=2"])


@pytest.mark.parametrize(
    ("benchmark", "expected"),
    [
        ("streaming_bench_omni", ("own", 60, 2)),  # its questions are single
        ("streaming_bench_sqa", ("gold", 60, None)),
        ("omni_mmi_state", ("own", None, None)),
        ("omni_mmi_dependency", ("own", None, 0)),
        ("pho_stream", ("own", 60, None)),
        ("daily_omni", ("own", 10, 2)),
        ("mixer_simmc", ("own", 10, 2)),
        ("mixer_nextqa", ("own", 10, 2)),
    ],
)
def test_a_benchmark_sets_its_protocol_unless_the_command_does(benchmark, expected):
    assert protocol(with_benchmark(own_model(), benchmark)) == expected
    overrides = ["decode.history=gold", "input.window=5", "input.history=1"]
    assert protocol(with_benchmark(own_model(), benchmark, overrides)) == ("gold", 5, 1)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ("dataset.test = t.json", ("own", 10, 2)),
        ("extends = mixer, dataset.test = t.json", ("own", 10, 2)),
        ("extends = pho_stream, input.window = 2 minutes", ("own", 120, None)),
    ],
)
def test_a_users_benchmark_changes_only_what_it_sets(block, expected):
    Path("own.conf").write_text(f"mine {{ {block} }}")
    assert protocol(with_benchmark(own_model(), "mine", config=Path("own.conf"))) == expected


# Files.


@pytest.mark.parametrize(
    ("listed", "options"),
    [
        (["A.Lebrun", "Fan", "Xu", "Ma"], ("A.Lebrun", "Fan", "Xu", "Ma")),
        (["A. A.w", "B. B.x", "C. M. y", "D. z"], ("w", "x", "M. y", "z")),
        (["A. w", "", "B. x", "and so on", "C. y", "D. z", "E. ."], ("w", "x and so on", "y", "z")),
        (["A. w", "C. y", "B. x", "D. z"], ("w", "x", "y", "z")),
        (["A. w", "B. x", "C. y", "B. z"], ("w", "x", "y", "z")),
    ],
)
def test_streaming_benchs_letters_keep_their_meaning(listed, options):
    (dialog,) = task_of("streaming_bench_omni", [streaming_entry(options=listed)]).dialogs()
    assert (dialog.video, dialog.last.options, dialog.last.option, dialog.last.time) == ("v", options, 1, 25)


def test_only_streaming_benchs_known_slips_are_mended():
    videos = "sample_32_Anomaly_Context_Understanding", "v"
    task = task_of("streaming_bench_omni", [streaming_entry("00:21:00", video=video) for video in videos])
    assert [dialog.last.time for dialog in task.dialogs()] == [21, 21 * 60]
    assert task.facts.caveats == ["mistyped-times-mended:1"]


@pytest.mark.parametrize(
    ("benchmark", "content", "problem"),
    [
        ("streaming_bench_omni", [streaming_entry("soon")], "row 1: time: 'soon' is no time"),
        ("streaming_bench_sqa", [[streaming_entry(), streaming_entry("")]], "dialog 1, entry 2, .* no time_stamp"),
        ("streaming_bench_omni", {"video": "v"}, "must be a list"),
        ("omni_mmi_state", [{"video": "v", "qa": [{"question": "q", "timestamp": "3"}]}], "a start and an end"),
        ("pho_stream", [pho_entry("a.mp4", ("q", "a", "0:01", "forward"))], "no questions that can be asked"),
        ("pho_stream", [pho_entry("a__b/c.mp4"), pho_entry("a/b__c.mp4")], "would both be named"),
    ],
)
def test_a_file_that_is_not_the_benchmarks_is_refused(benchmark, content, problem):
    with pytest.raises(UserError, match=problem):
        task_of(benchmark, content).dialogs()


def test_videos_of_one_name_are_found_by_their_paths():
    files = [Path("videos", folder, "0.mp4") for folder in ("a/x", "b/x", "b/y")]
    for file in files:
        file.parent.mkdir(parents=True)
        file.touch()
    names = [name_by_path(path) for path in ("./a/x/0.mp4", "/b/x/0.mp4", "c/x/0.mp4")]
    assert find_named([Path("videos")], names) == {"a__x__0": files[0], "b__x__0": files[1]}
    assert find_named([Path("videos/b")], names) == {"b__x__0": files[1]}
    for name in ("0", "x__0"):
        with pytest.raises(UserError, match="have one name"):
            find_named([Path("videos")], [name])


# Evaluating. Each frame of a made-up video shows its own number, and the server reads that.


def write_counting_video(path, seconds, first=0):
    def draw(time):
        bits = [(first + int(time // FRAME_SECONDS)) >> bit & 1 for bit in range(BITS)]
        return np.broadcast_to(np.repeat(bits, 8)[None, :, None] * 255, (16, 8 * BITS, 3)).astype(np.uint8, order="C")

    return write_video(path, np.arange(0, seconds + 2 * FRAME_SECONDS, FRAME_SECONDS), draw)


def frames_of(request):
    numbers = []
    for part in parts_of(request, "image_url"):
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(part["url"].partition(",")[2]))).convert("L"))
        numbers.append(sum(int(pixels[8, 8 * bit + 4] > 127) << bit for bit in range(BITS)))
    return numbers


def is_trial(request):
    return parts_of(request, "text")[-1].endswith(TRIAL)


def serve(server, answer):
    """Let the server reply with `answer(request)`, and as a judge, give 5 to the very reference and else 1."""

    def reply(server, request):
        if is_trial(request):
            return completion("OK")(server, request)
        if request["model"] != "judge":
            return completion(answer(request))(server, request)
        data = json.loads(parts_of(request, "text")[0].rpartition("\n\n")[2])
        is_right = data["candidate"] in data["references"]
        verdict = {"correct": "yes" if is_right else "no", "score": 5 if is_right else 1}
        return completion(json.dumps(verdict))(server, request)

    server.usual = reply


def evaluate(cli, server, benchmark, file, *more, judged=False):
    model = "--pretrained", "model", "--url", server.url, "--videos", "videos", "pretrained.sound=none"
    judge = ["--judge", "judge", "--judge-url", server.url] if judged else []
    quick = "--json", "--no-report", "--no-meteor"
    result = cli("evaluate", "--benchmark", benchmark, *quick, *judge, *model, f"dataset.test={file}", *more)
    return json.loads(result.out), result.err


def asked_of(server, model="model"):
    return [request for request in server.requests if request["model"] == model and not is_trial(request)]


def test_sequential_questions_come_with_the_right_letters_of_earlier_times(cli, server):
    write_counting_video("videos/v.mp4", 100)
    times = "00:00:25", "00:01:35", "00:00:45"
    dialog = [streaming_entry(time, question=f"What at {time}?") for time in times]
    scores, _ = evaluate(cli, server, "streaming_bench_sqa", write("t.json", [dialog]))
    assert (scores["scores"]["Accuracy"], scores["by_type"]) == (0, {"Sound": 0})
    assert scores["split"] == "streaming_bench_sqa" and "window:60s" in scores["signature"]
    assert scores["asked_with"] == {"pretrained.sound": "none"}  # the protocol gives a baseline no new row

    seen = {(min(frames_of(each)), max(frames_of(each)), len(frames_of(each))): each for each in asked_of(server)}
    assert seen.keys() == {(0, 2, 25), (3, 9, 60), (0, 4, 45)}
    earlier, letter, _ = parts_of(seen[0, 4, 45], "text")
    assert "00:00:25" in earlier and letter == "B"


def test_a_dependent_question_has_the_models_answer_and_its_judge_the_right_one(cli, server):
    write_counting_video("videos/v.mp4", 100)
    turns = [("What is made?", "tea", "15.0 -- 25.0"), ("What comes after ##ANSWER##?", "milk", "85.0 -- 95.0")]
    asked = [dict(zip(("question", "answer", "timestamp"), turn, strict=True)) for turn in turns]
    file = write("t.json", [{"video": "v.mp4", "qa": asked}])
    serve(server, lambda _: "milk")
    scores, warnings = evaluate(cli, server, "omni_mmi_dependency", file, judged=True)
    assert (scores["scores"]["Judge_accuracy"], scores["scores"]["Dialog_Judge_accuracy"]) == (0.5, 0)
    assert "history:own" in scores["signature"] and "no judge is named" not in warnings

    last = asked_of(server)[-1]
    assert len(last["messages"]) == 1 and parts_of(last, "text")[-1].endswith("What comes after milk?")
    assert (frames_of(last)[0], frames_of(last)[-1]) == (0, 9)
    assert any("What comes after tea?" in parts_of(each, "text")[0] for each in asked_of(server, "judge"))

    (answers,) = Path("models").glob("*/*/answers.json")
    again = cli("score", answers, "--references", file, "--benchmark", "omni_mmi_dependency", "--json", "--no-meteor")
    assert json.loads(again.out)["scores"]["Exact"] == 0.5 and "no judge is named" in again.err


def test_pho_streams_videos_are_never_confused_and_its_forward_questions_never_shown(cli, server):
    entries = []
    for folder, first in (("a", 100), ("b", 200)):
        write_counting_video(f"videos/{folder}/output_1.mp4", 30, first)
        asked = [
            ("What now?", f"frame {first}", "00:05", "instant"),
            ("Tell me when it ends.", "the secret", "00:10", "forward"),
            ("What now?", f"frame {first + 2}", "0:25", "backward"),
        ]
        entries.append(pho_entry(f"{folder}/output_1.mp4", *asked))
    serve(server, lambda request: f"frame {frames_of(request)[-1]}")
    scores, warnings = evaluate(cli, server, "pho_stream", write("t.json", entries))
    assert scores["scores"]["Exact"] == 1 and scores["by_type"].keys() == {"instant", "backward"}
    assert "no judge is named" in warnings
    assert len(asked_of(server)) == 4 and "secret" not in json.dumps(server.requests)

    (answers,) = Path("models").glob("*/*/answers.json")
    again = avdialog.score(answers, "t.json", meteor=False)
    assert set(again.videos) == {"a__output_1", "b__output_1"}  # which error bars resample
    for signature in (scores["signature"], again.signature):
        assert "|forward-questions-left-out:2|judge-scale:ours|" in signature


def test_pho_streams_videos_each_get_features_of_their_own(cli):
    for folder, first in (("a", 0), ("b", 4000), ("unasked", 7)):
        write_counting_video(f"videos/{folder}/output_1.mp4", 0, first)
    entries = [pho_entry(f"{folder}/output_1.mp4", ("What now?", "this", "0:05", "instant")) for folder in "ab"]
    extractor = f"extract.appearance={{model = {tiny_encoder('vit')}, size = 32, seconds = 10}}"
    chosen = "--benchmark", "pho_stream", "--out", "features", "--streams", "appearance"
    cli("extract", *chosen, "videos", extractor, f"dataset.test={write('t.json', entries)}")
    files = sorted(Path("features/appearance").iterdir())
    assert [file.stem for file in files] == ["a__output_1", "b__output_1"]
    assert [Path(read_record(file).file).parent.name for file in files] == ["a", "b"]


# The real files, which these functions read apart from the package: as dialogs of (video, question, answer, time).


def seconds_of(clock):
    mistyped = {"00:21:00": "0:21", "05:11:00": "5:11"}
    return sum(int(part) * 60**power for power, part in enumerate(reversed(mistyped.get(clock, clock).split(":"))))


def streaming_bench_dialogs(content):
    for dialog in content:
        asked = [
            (entry, each) for entry in (dialog if isinstance(dialog, list) else [dialog]) for each in entry["questions"]
        ]
        yield [
            (entry["video_path"], each["question"], each["answer"], seconds_of(each["time_stamp"]))
            for entry, each in asked
        ]


def omni_mmi_dialogs(content):
    for entry in content:
        yield [
            (entry["video"], each["question"], each["answer"], float(each["timestamp"].split()[-1]))
            for each in entry["qa"]
        ]


def pho_stream_dialogs(content):
    for entry in content:
        asked = [each for each in entry["verified_responses"] if each["time_type"] != "forward"]
        if asked:
            yield [
                (entry["video_path"], each["user_query"], each["response"], seconds_of(each["timestamp_question"]))
                for each in asked
            ]


def last_line(text):
    return " ".join(text.strip().splitlines()[-1].split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("benchmark", "file", "dialogs_in", "count"),
    [
        ("streaming_bench_omni", "streaming_bench/questions_omni.json", streaming_bench_dialogs, 1500),
        ("streaming_bench_sqa", "streaming_bench/questions_sqa.json", streaming_bench_dialogs, 250),
        ("omni_mmi_state", "omni_mmi/dynamic_state_grounding.json", omni_mmi_dialogs, 704),
        ("omni_mmi_dependency", "omni_mmi/multiturn_dependency_reasoning.json", omni_mmi_dialogs, 786),
        ("pho_stream", "pho_stream/phostream_annotations.json", pho_stream_dialogs, 2770),
    ],
)
def test_a_real_file_is_read_and_scored_whole(cli, server, testdata, benchmark, file, dialogs_in, count):
    file = testdata / "data" / file
    dialogs = list(dialogs_in(read(file)))
    is_lettered = dialogs_in is streaming_bench_dialogs
    video = write_counting_video("video.mp4", max(time for dialog in dialogs for *_, time in dialog))
    for path in {Path("videos", dialog[0][0]) for dialog in dialogs}:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(video, path)

    # The server knows an answer by its question and its last frame, and has every seventh wrong.
    known = {}
    expected = []
    for dialog in dialogs:
        reply = "##ANSWER##"
        expected.append([])
        for _, question, answer, time in dialog:
            key = last_line(question.replace("##ANSWER##", reply)), max(0, math.ceil(time / FRAME_SECONDS) - 1)
            reply = known.setdefault(key, answer if len(known) % 7 else "nobody knows")
            expected[-1].append(reply.strip() == answer.strip())

    unexpected = []

    def answer(request):
        text = parts_of(request, "text")[-1].removesuffix(YES_OR_NO)
        question = text.partition("\nA. ")[0] if is_lettered else text
        key = last_line(question), max(frames_of(request), default=0)
        if key not in known:
            unexpected.append(key)
        return known.get(key, "what ?")

    serve(server, answer)
    scores, _ = evaluate(cli, server, benchmark, file, "pretrained.frames=1", judged=not is_lettered)
    assert not unexpected
    assert f"|n:{count}|" in scores["signature"] and len(asked_of(server)) == count
    accuracy = sum(map(sum, expected)) / count
    metric = "Accuracy" if is_lettered else "Judge_accuracy"
    assert scores["scores"][metric] == pytest.approx(accuracy, abs=1e-12)
    if count > len(dialogs):
        assert scores["scores"][f"Dialog_{metric}"] == pytest.approx(np.mean(list(map(all, expected))), abs=1e-12)
    if not is_lettered:
        assert scores["scores"]["Judge_score"] == pytest.approx(1 + 4 * accuracy)
