"""Extraction's time for a minute of video, and its memory for a minute and an hour: python -m benchmarks.extract"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import numpy as np

from avdialog import load_settings
from avdialog.extract.extraction import Extraction
from avdialog.extract.video import VideoFile
from avdialog.runtime.devices import best_device
from benchmarks.workload import hardware, peak_megabytes

WIDTH, HEIGHT, FRAME_RATE, SAMPLE_RATE = 640, 360, 25, 48000


def write_minute(path: Path) -> None:
    """Synthetic: drifting blocks of colour, and a tone in stereo."""
    blocks = np.random.default_rng(0).integers(0, 255, (HEIGHT // 40, WIDTH // 40, 3), np.uint8)
    scene = blocks.repeat(40, 0).repeat(40, 1)
    tone = np.tile(0.3 * np.sin(2 * np.pi * 440 * np.arange(SAMPLE_RATE, dtype=np.float32) / SAMPLE_RATE), (2, 1))
    with av.open(str(path), "w") as container:
        picture = container.add_stream("libx264", FRAME_RATE, {"preset": "ultrafast"}, width=WIDTH, height=HEIGHT)
        sound = container.add_stream("aac", SAMPLE_RATE, layout="stereo")
        for index in range(60 * FRAME_RATE):
            if index % FRAME_RATE == 0:
                second = av.AudioFrame.from_ndarray(tone, format="fltp", layout="stereo")
                second.sample_rate, second.pts = SAMPLE_RATE, index // FRAME_RATE * SAMPLE_RATE
                container.mux(sound.encode(second))
            container.mux(picture.encode(av.VideoFrame.from_ndarray(np.roll(scene, 2 * index, 1), format="rgb24")))
        container.mux([*picture.encode(), *sound.encode()])


def repeat(minute: Path, path: Path, times: int) -> None:
    with av.open(str(path), "w") as container:
        with av.open(str(minute)) as source:
            streams = [container.add_stream_from_template(stream) for stream in source.streams]
        for index in range(times):
            with av.open(str(minute)) as source:
                for packet in source.demux():
                    if packet.dts is not None and 0 <= packet.dts * packet.time_base < 60:
                        shift = round(60 * index / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = streams[packet.stream.index]
                        container.mux(packet)


def measure(path: Path, name: str, overrides: list[str]) -> tuple[float, float]:
    """Seconds, not counting the model's loading, and the process's peak megabytes."""
    settings = load_settings("mixer_video", overrides)
    extraction = Extraction(settings.extract, best_device(settings.cpu))
    extraction.load(name)
    start = time.perf_counter()
    extraction.extract(name, VideoFile(path))
    return time.perf_counter() - start, peak_megabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60, help="the long video's length (default: 60)")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    settings = load_settings("mixer_video", args.overrides)
    print(hardware(best_device(settings.cpu).type))
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder, "short.mp4"), Path(folder, "long.mp4")
        write_minute(short)
        repeat(short, long, args.minutes)
        for name in settings.extract:
            for path, minutes in ((short, 1), (long, args.minutes)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    seconds, megabytes = fresh.submit(measure, path, name, args.overrides).result()
                print(f"{name}, {minutes} min: {seconds:.1f} s, peak {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
