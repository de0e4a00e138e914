"""Extraction with encoders that cost nothing, against FFmpeg's decoding alone: python -m benchmarks.extract

A GPU's encoders nearly do. All else is measured: decoding, resizing, spectrograms, batching and writing the files.
It also gives the peak memory for a minute of video and for an hour.
"""

import argparse
import multiprocessing
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from avdialog import load_settings
from avdialog.extract.extraction import Extraction, extract_to_files
from avdialog.extract.inputs import usable_cores
from benchmarks.workload import hardware, peak_megabytes, spread, with_range

WIDTH, HEIGHT, FRAME_RATE, SAMPLE_RATE = 854, 480, 30, 44100
SECONDS = 30
VIDEOS = 12
ROUNDS = 3


def write_video(path: Path) -> None:
    """Synthetic: a textured scene that pans, with a sensor's noise, and noisy sound. The codecs have their defaults."""
    rng = np.random.default_rng(0)
    size = (WIDTH + SECONDS * FRAME_RATE, HEIGHT)
    scales = [
        Image.fromarray(rng.integers(0, 60, (side, 4 * side, 3), np.uint8)).resize(size) for side in (4, 16, 64, 200)
    ]
    scene = sum(map(np.asarray, scales))
    noise = rng.integers(0, 12, (7, HEIGHT, WIDTH, 1), np.uint8)
    with av.open(str(path), "w") as container:
        picture = container.add_stream("libx264", FRAME_RATE, width=WIDTH, height=HEIGHT)
        sound = container.add_stream("aac", SAMPLE_RATE, layout="stereo")
        for index in range(SECONDS * FRAME_RATE):
            if index % FRAME_RATE == 0:
                samples = 0.1 * rng.standard_normal((2, SAMPLE_RATE), np.float32)
                second = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
                second.sample_rate = SAMPLE_RATE
                second.pts = index // FRAME_RATE * SAMPLE_RATE
                container.mux(sound.encode(second))
            pixels = scene[:, index : index + WIDTH] + noise[rng.integers(len(noise))]
            container.mux(picture.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux([*picture.encode(), *sound.encode()])


def repeat(video: Path, path: Path, times: int) -> None:
    with av.open(str(path), "w") as container:
        with av.open(str(video)) as source:
            streams = [container.add_stream_from_template(stream) for stream in source.streams]
        for index in range(times):
            with av.open(str(video)) as source:
                for packet in source.demux():
                    if packet.pts is not None and 0 <= packet.pts * packet.time_base < SECONDS:
                        shift = round(SECONDS * index / packet.time_base)
                        packet.pts += shift
                        packet.dts += shift
                        packet.stream = streams[packet.stream.index]
                        container.mux(packet)


def free_extraction() -> Extraction:
    """`mixer_video`'s extractors, whose work on the device is replaced by zeros."""
    extraction = Extraction(load_settings("mixer_video").extractors, torch.device("meta"))
    row = np.zeros(384, np.float32)
    outputs = {"appearance": row, "motion": row, "objects": row[None], "sound": [row] * SECONDS, "transcript": ""}
    for name, output in outputs.items():
        extractor: Any = extraction.load(name)
        extractor.encode = lambda inputs, output=output: [output] * len(inputs)
    extraction.device = torch.device("cpu")
    return extraction


def extract(extraction: Extraction, videos: list[Path]) -> float:
    """The seconds that it takes."""
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        outcome = extract_to_files(extraction, {video.stem: video for video in videos}, Path(out))
        assert outcome.extracted == len(videos), outcome.failures
        return time.perf_counter() - start


def decode(videos: list[Path]) -> float:
    """The seconds in which FFmpeg decodes picture and sound, in a process for each core."""
    commands = [["ffmpeg", "-v", "error", "-threads", "1", "-i", video, "-f", "null", "-"] for video in videos]
    start = time.perf_counter()
    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(subprocess.check_call, commands))
    return time.perf_counter() - start


def time_and_memory(video: Path) -> tuple[float, float]:
    return extract(free_extraction(), [video]), peak_megabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60, help="the long video's length (default: 60)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        video = Path(folder, "video.mp4")
        write_video(video)
        print(f"{hardware()}; synthetic videos of {video.stat().st_size * 8 / SECONDS / 1e6:.1f} Mbit/s")
        videos = [Path(shutil.copy(video, Path(folder, f"{number}.mp4"))) for number in range(VIDEOS)]
        extraction = free_extraction()
        rounds = [(decode(videos), extract(extraction, videos)) for _ in range(ROUNDS)]
        print("FFmpeg, videos/s:", with_range(spread([VIDEOS / theirs for theirs, _ in rounds])))
        print("ours, videos/s:", with_range(spread([VIDEOS / ours for _, ours in rounds])))
        print("ratio:", with_range(spread([theirs / ours for theirs, ours in rounds])), flush=True)

        for minutes in (1, args.minutes):
            repeat(video, Path(folder, "long.mp4"), minutes * 60 // SECONDS)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, megabytes = fresh.submit(time_and_memory, Path(folder, "long.mp4")).result()
            print(f"{minutes} min: {seconds:.1f} s, peak {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
