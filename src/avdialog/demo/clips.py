"""Synthetic clips with sound: a coloured shape that moves, and a tone. Each fact is drawn independently."""

from pathlib import Path
from typing import Any

import numpy as np

from avdialog.demo.corpus import HeldOutQuestion, Topic, numbered_video, write_dialogs, write_test, write_training
from avdialog.errors import UserError
from avdialog.extract.decode import import_av
from avdialog.files.atomic import replacing
from avdialog.progress import progress_bar

SECONDS = 2
FRAME_RATE = 12
SAMPLE_RATE = 16000
SIDE = 160  # of a frame, in pixels
NEW_CLIP = "new_clip.mp4"

COLOURS = {"red": (230, 40, 40), "green": (40, 200, 70), "blue": (60, 110, 255), "yellow": (240, 220, 40)}
MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
TONES = {"low": 220, "middle": 660, "high": 2000}  # Hz


TOPICS = {
    "colour": Topic("appearance", "What colour is it?", "It is {}.", list(COLOURS)),
    "shape": Topic("appearance", "What shape is it?", "It is a {}.", ["circle", "square", "triangle"]),
    "movement": Topic("motion", "Which way does it move?", "It moves {}.", list(MOVES)),
    "tone": Topic("sound", "What can you hear?", "I hear a {} tone.", list(TONES)),
}
NEW_FACTS = {"colour": "yellow", "shape": "triangle", "movement": "up", "tone": "high"}


def write_clips(folder: Path, train: int = 200, test: int = 40) -> None:
    """Write `videos/`, `train.json` and `test.json`, as a user's own data would lie."""
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Give another --out.")
    with replacing(folder.resolve()) as made:
        dialogs = _draw(made / "videos", {"train": train, "test": test}, np.random.default_rng(0))
        for split, theirs in dialogs.items():
            write_dialogs(made / f"{split}.json", theirs)


def write_corpus(folder: Path, train: int = 400, val: int = 20, test: int = 60) -> list[str]:
    """Write `data/videos/`, `data/raw/` and a clip that is in no split. Give the training text."""
    rng = np.random.default_rng(0)
    dialogs = _draw(folder / "data/videos", {"train": train, "val": val, "test": test}, rng)
    write_clip(folder / NEW_CLIP, NEW_FACTS, rng)

    questions = []
    for dialog in dialogs["test"]:
        for index, turn in enumerate(dialog["dialog"]):
            questions.append(HeldOutQuestion(dialog, index, [turn["answer"]]))
    write_test(folder / "data/raw", 7, questions)
    return write_training(folder / "data/raw", dialogs["train"], dialogs["val"])


def _draw(folder: Path, sizes: dict[str, int], rng: np.random.Generator) -> dict[str, list[dict[str, Any]]]:
    """Write so many clips for each split, and give their dialogs."""
    dialogs: dict[str, list[dict[str, Any]]] = {split: [] for split in sizes}
    videos = []
    for split, size in sizes.items():
        videos += [(split, numbered_video(split, number)) for number in range(size)]
    for split, name in progress_bar("Drawing", "clip", videos):
        facts = {key: str(rng.choice(topic.values)) for key, topic in TOPICS.items()}
        write_clip(folder / f"{name}.mp4", facts, rng)
        turns = [_turn(str(key), facts, rng, split) for key in rng.permutation(list(TOPICS))]
        dialogs[split].append({"image_id": name, "dialog": turns})
    return dialogs


def _turn(key: str, facts: dict[str, str], rng: np.random.Generator, split: str) -> dict[str, str]:
    question = TOPICS[key].question
    if split == "train":  # in the various ways that people type it
        question = str(rng.choice([question, question.lower()]))
        question = question.replace("?", str(rng.choice(["?", " ?", ""])))
        question = question.replace("colour", str(rng.choice(["colour", "color"])))
    return {"question": question, "answer": TOPICS[key].answer.format(facts[key]), "type": key}


def write_clip(path: Path, facts: dict[str, str], rng: np.random.Generator) -> None:
    av = import_av()
    path.parent.mkdir(parents=True, exist_ok=True)
    radius = rng.uniform(24, 32)
    centre = SIDE / 2 + rng.uniform(-14, 14, 2)
    travel = rng.uniform(45, 65) * np.array(MOVES[facts["movement"]])
    colour = np.array(COLOURS[facts["colour"]]) * rng.uniform(0.85, 1)
    background = rng.uniform(10, 45)
    samples = _noisy_tone(TONES[facts["tone"]], rng)

    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        picture = container.add_stream("libx264", FRAME_RATE, width=SIDE, height=SIDE)
        sound = container.add_stream("aac", SAMPLE_RATE, layout="mono")
        for progress in np.linspace(-0.5, 0.5, SECONDS * FRAME_RATE):
            inside = _shape(facts["shape"], centre + progress * travel, radius)
            pixels = np.where(inside[..., None], colour, background).astype(np.uint8)
            container.mux(picture.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        frame.pts = 0
        container.mux(sound.encode(frame))
        # With no frame, an encoder gives up what it still holds.
        container.mux(sound.encode())
        container.mux(picture.encode())


def _noisy_tone(hertz: float, rng: np.random.Generator) -> np.ndarray:
    loudness = rng.uniform(0.2, 0.6)
    detuning = rng.uniform(0.93, 1.07)
    times = np.arange(SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    tone = loudness * np.sin(2 * np.pi * hertz * detuning * times)
    return (tone + 0.01 * rng.normal(size=len(tone))).astype(np.float32)


def _shape(shape: str, centre: np.ndarray, radius: float) -> np.ndarray:
    """Whether each pixel is inside the shape."""
    rows, columns = np.mgrid[:SIDE, :SIDE]
    x = (columns - centre[0]) / radius
    y = (rows - centre[1]) / radius
    if shape == "circle":
        return x**2 + y**2 < 1
    if shape == "square":
        return np.maximum(abs(x), abs(y)) < 0.9
    return (abs(x) < (y + 1) * 0.6) & (y < 0.9)  # a triangle that points up
