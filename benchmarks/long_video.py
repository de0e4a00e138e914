"""Questions along a long video, against FFmpeg's decoding it once: python -m benchmarks.long_video FOLDER

Each question has a window of 60 s. The models cost nothing: a server that answers at once, and `mixer_video`'s
extractors with zeros for their encoders. All else is measured: opening and hashing the file, decoding, resizing,
spectrograms and requests. Each path runs in a process of its own, whose peak memory includes its imports.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import av
import numpy as np

from avdialog import load_settings
from avdialog.dialog.time import Stretch
from avdialog.extract.decode import VideoFile
from avdialog.extract.playback import Playback
from avdialog.inference.answerers import open_answerer
from avdialog.inference.answerers.answerer import ModelChoice
from avdialog.tasks import get_task
from benchmarks.extract import FRAME_RATE, HEIGHT, SECONDS, WIDTH, free_extraction, repeat, write_video
from benchmarks.workload import hardware, peak_megabytes

T = TypeVar("T")

WINDOW = 60
QUESTIONS_AN_HOUR = 100
MOST_RATIO = 1.5
MOST_MEGABYTES = 1000


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    gaps: list[float]  # the seconds from each question to the next


class Clock:
    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.cpu_start = cpu_seconds()
        self.laps: list[float] = []

    def timing(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.laps.append(time.perf_counter())
            yield item

    def stop(self) -> Measured:
        seconds = time.perf_counter() - self.start
        return Measured(seconds, cpu_seconds() - self.cpu_start, peak_megabytes(), np.diff(self.laps).tolist())


def cpu_seconds() -> float:
    """Of this process and of those that it has waited for."""
    return sum(os.times()[:4])


def long_video(folder: Path, minutes: int) -> Path:
    """Half a minute is encoded, and its packets are repeated."""
    clip = folder / "clip.mp4"
    video = folder / f"{minutes}-minutes" / "video.mp4"
    unfinished = folder / "unfinished.mp4"
    video.parent.mkdir(parents=True, exist_ok=True)
    if not clip.exists():
        write_video(unfinished)
        unfinished.replace(clip)
    if not video.exists():
        repeat(clip, unfinished, minutes * 60 // SECONDS)
        unfinished.replace(video)
    return video


def decode_once(video: Path) -> Measured:
    """Every frame and all sound, by the ffmpeg program, or without one by the same libraries."""
    clock = Clock()
    if shutil.which("ffmpeg"):
        subprocess.check_call(["ffmpeg", "-nostdin", "-v", "error", "-i", video, "-f", "null", "-"])
        return clock.stop()
    with av.open(str(video)) as container:
        container.streams.video[0].thread_type = "AUTO"
        for packet in container.demux():
            packet.decode()
    return clock.stop()


def ask_server(video: Path, times: list[float], url: str, frames: int) -> Measured:
    """As `evaluate --pretrained --url` does, with the frames and the sound."""
    table = video.with_name("questions.jsonl")
    rows = [
        {"video": video.stem, "time": at, "question": f"What happens at {at}?", "answer": "It pans."} for at in times
    ]
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    overrides = [f"dataset.test={json.dumps(str(table))}", f"input.window={WINDOW}", f"pretrained.frames={frames}"]
    settings = load_settings("pretrained", ["dataset.reader=table", *overrides])
    answerer = open_answerer(ModelChoice(settings, name="mock", url=url, videos=video.parent))
    answerer.load()

    clock = Clock()
    asked = answerer.loader.split(get_task(settings.dataset, "test"))
    questions: Any = clock.timing(asked.questions)  # each is taken when the one before has been read from the video
    answers = answerer.answer(questions)
    assert not any(answer.failure for answer in answers)
    return clock.stop()


def extract(video: Path, times: list[float]) -> Measured:
    """As a run gets its features."""
    extraction = free_extraction()
    rows = load_settings("mixer_video").input.rows
    stretches = [Stretch(max(0, at - WINDOW), at, ends_now=True) for at in times]

    clock = Clock()
    made = extraction.extract_stretches(list(extraction.settings), Playback(VideoFile(video)), stretches, rows)
    assert sum(1 for _ in clock.timing(made)) == len(times)
    return clock.stop()


class AnswersAtOnce(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "It pans."}}
        body = json.dumps({"id": "1", "object": "chat.completion", "choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any, **__: Any) -> None:
        pass


def in_fresh_process(measure: Callable[..., Measured], *arguments: Any) -> Measured:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(measure, *arguments).result()


def report(name: str, ours: Measured, theirs: Measured) -> None:
    tenth = max(1, round(len(ours.gaps) / 10))
    first = np.mean(ours.gaps[:tenth])
    last = np.mean(ours.gaps[-tenth:])
    print(
        f"{name}: {ours.seconds:.1f} s, {ours.seconds / theirs.seconds:.2f} times FFmpeg's (at most {MOST_RATIO}); "
        f"{ours.cpu_seconds:.1f} s of CPU, {ours.cpu_seconds / theirs.cpu_seconds:.2f} times; "
        f"a question of the first tenth {first:.2f} s, of the last {last:.2f} s; "
        f"peak {ours.megabytes:.0f} MB (under {MOST_MEGABYTES})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the video is kept")
    parser.add_argument("--minutes", type=int, default=60, help="its length, of 2 or more (default: 60)")
    parser.add_argument("--frames", type=int, default=16, help="how many the server gets for a question (default: 16)")
    args = parser.parse_args()
    if args.minutes < 2:
        parser.error("--minutes must be 2 or more")

    video = long_video(args.folder, args.minutes)
    # Not quite evenly, so that no two questions share a frame.
    count = round(QUESTIONS_AN_HOUR * args.minutes / 60)
    evenly = np.linspace(WINDOW + 10, 60 * args.minutes - 10, count)
    times = (evenly + np.random.default_rng(0).uniform(-10, 10, count)).round(2).tolist()
    megabits = video.stat().st_size * 8 / (60 * args.minutes) / 1e6
    print(f"{hardware()}; {count} questions about {args.minutes} minutes of synthetic H.264 and AAC,", end=" ")
    print(f"{WIDTH} × {HEIGHT} at {FRAME_RATE} frames a second, {megabits:.1f} Mbit/s", flush=True)

    theirs = decode_once(video)
    decoder = "ffmpeg" if shutil.which("ffmpeg") else "FFmpeg through PyAV"
    print(f"{decoder}: {theirs.seconds:.1f} s; {theirs.cpu_seconds:.1f} s of CPU", flush=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), AnswersAtOnce) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        report(f"served, {args.frames} frames", in_fresh_process(ask_server, video, times, url, args.frames), theirs)
        server.shutdown()
    report("extracted", in_fresh_process(extract, video, times), theirs)


if __name__ == "__main__":
    main()
