"""Two lossless videos that agree up to a moment, and then differ in every frame, every sample and their length."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

PARTING = 3  # the second at which they part. A frame begins exactly there.
FRAME_RATE = 10
SAMPLE_RATE = 44100


def write_lossless(path, frames, sound, sound_at=0, pictures_at=0):
    """`frames` are [n, height, width, 3] bytes, and `sound` is [samples, 2] in 16 bits."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        _, height, width, _ = frames.shape
        picture = container.add_stream("ffv1", FRAME_RATE, width=width, height=height, pix_fmt="bgr0")
        track = container.add_stream("flac", SAMPLE_RATE, layout="stereo")
        samples = av.AudioFrame.from_ndarray(sound.reshape(1, -1), format="s16", layout="stereo")
        samples.sample_rate = SAMPLE_RATE
        samples.time_base = Fraction(1, SAMPLE_RATE)
        samples.pts = round(sound_at * SAMPLE_RATE)
        packets = [*track.encode(samples), *track.encode()]
        for number, pixels in enumerate(frames, round(pictures_at * FRAME_RATE)):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, FRAME_RATE)
            packets += picture.encode(frame)
        container.mux(sorted([*packets, *picture.encode()], key=lambda packet: packet.dts * packet.time_base))
    return path


def noise(seconds, seed):
    """Frames of coloured squares, and sound that is the same in both channels."""
    rng = np.random.default_rng(seed)
    frames = rng.integers(256, size=(round(seconds * FRAME_RATE), 4, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    return frames, rng.integers(-1000, 1000, (round(seconds * SAMPLE_RATE), 1), np.int16).repeat(2, 1)


def write_twins(name="v.mkv", sound_at=0):
    """Under one name in two folders. The second goes on loudly, in opposite phase, which changes how it is mixed."""
    frames, sound = noise(PARTING, seed=0)
    sound = sound[round(sound_at * SAMPLE_RATE) :]
    paths = []
    for folder, seconds, gains in (("short", 0.5, [1, 1]), ("long", 4, [30, -30])):
        later_frames, later_sound = noise(seconds, seed=len(folder))
        whole = np.concatenate([frames, later_frames]), np.concatenate([sound, later_sound * np.int16(gains)])
        paths.append(write_lossless(Path(folder, name), *whole, sound_at))
    return paths
