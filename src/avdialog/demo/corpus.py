"""A synthetic corpus in the organisers' file formats.

Each kind of question has one source that decides its answer. The sources are drawn independently and no dialog asks
anything twice, so nothing else gives an answer away.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avdialog.files.atomic import write_json, write_text
from avdialog.tasks.avsd_format import UNDISCLOSED


class Topic(NamedTuple):
    """A kind of question, and the input that decides its answer."""

    source: str  # a stream, "caption" or "history"
    question: str
    answer: str
    values: list[str]


class Asked(NamedTuple):
    """A test question: a turn of a dialog, with its references."""

    dialog: dict[str, Any]
    turn: int
    references: list[str]

    def up_to_it(self, answer: Any, **more: Any) -> dict[str, Any]:
        *history, last = self.dialog["dialog"][: self.turn + 1]
        return self.dialog | {"dialog": [*history, last | {"answer": answer, **more}]}


def write_dialogs(path: Path, dialogs: list[dict[str, Any]]) -> None:
    write_json(path, {"type": "scene_aware_dialog", "version": "synthetic", "dialogs": dialogs})


def write_training(raw: Path, train: list[dict[str, Any]], val: list[dict[str, Any]]) -> list[str]:
    """Write the training and validation dialogs, and give the training text."""
    write_dialogs(raw / "train_set4DSTC7-AVSD.json", train)
    write_dialogs(raw / "valid_set4DSTC7-AVSD.json", val)
    described = [dialog.get(key, "") for dialog in train for key in ("caption", "summary")]
    return described + [text for dialog in train for turn in dialog["dialog"] for text in turn.values()]


def write_test(raw: Path, dstc: int, questions: list[Asked]) -> None:
    """The questions of DSTC7 or 8, and their references in COCO's layout."""
    write_dialogs(raw / f"test_set4DSTC{dstc}-AVSD.json", [asked.up_to_it(UNDISCLOSED) for asked in questions])
    images = [{"name": f"{asked.dialog['image_id']}_{asked.turn}", "id": n} for n, asked in enumerate(questions, 1)]
    texts = [(n, text) for n, asked in enumerate(questions, 1) for text in asked.references]
    annotations = [{"image_id": n, "id": k, "caption": text} for k, (n, text) in enumerate(texts, 1)]
    write_json(raw / f"test_set4DSTC{dstc}-AVSD_multiref.json", {"images": images, "annotations": annotations})


WIDTHS = {"i3d_rgb": 32, "i3d_flow": 32, "sam": 16, "vggish": 16}


TOPICS = {
    "colour": Topic(
        "i3d_rgb", "what colour is the shirt ?", "the shirt is {} .", ["red", "green", "blue", "white", "black"]
    ),
    "event": Topic(
        "i3d_rgb", "what falls suddenly ?", "a {} falls over .", ["lamp", "chair", "vase", "broom", "ladder"]
    ),
    "movement": Topic(
        "i3d_flow", "which way do they move ?", "they move {} .", ["left", "right", "up", "down", "away"]
    ),
    "object": Topic("sam", "what are they holding ?", "they hold a {} .", ["book", "cup", "phone", "towel", "box"]),
    "sound": Topic(
        "vggish", "what can you hear ?", "i can hear {} .", ["music", "rain", "laughter", "barking", "traffic"]
    ),
    "place": Topic("caption", "what room is it ?", "it is the {} .", ["kitchen", "garage", "hall", "bedroom", "attic"]),
    "name": Topic("history", "what is their name ?", "their name is {} .", ["alex", "sam", "kim", "robin", "jo"]),
}


class Video(NamedTuple):
    name: str
    seconds: float
    event: tuple[float, float]  # when the thing falls
    facts: dict[str, str]
    topics: list[str]  # of each turn
    dialog: dict[str, Any]


def write_corpus(folder: Path, train: int = 1200, val: int = 40, test: int = 280) -> list[str]:
    """Write `data/raw/` and `data/features/`, with so many videos in each split. Give the training text."""
    rng = np.random.default_rng(0)
    patterns = {
        (name, value): rng.normal(size=WIDTHS[topic.source])
        for name, topic in TOPICS.items()
        if topic.source in WIDTHS
        for value in topic.values
    }
    sizes = {"train": train, "val": val, "test": test}
    videos = {split: [_video(f"{split[:2].upper()}{n:04}", rng) for n in range(size)] for split, size in sizes.items()}
    for split, theirs in videos.items():
        for stream in WIDTHS:
            features = folder / "data/features" / (stream + "_testset" * (split == "test"))
            features.mkdir(parents=True, exist_ok=True)
            for video in theirs:
                np.save(features / f"{video.name}.npy", _rows(video, stream, patterns, rng))

    raw = folder / "data/raw"
    write_text(raw / "duration_demo.csv", "".join(f"{video.name}.mp4 {video.seconds}\n" for video in videos["test"]))
    for dstc in (7, 8):
        write_test(raw, dstc, [_asked(v, list(TOPICS)[(n + dstc) % len(TOPICS)]) for n, v in enumerate(videos["test"])])
    _write_dstc10(raw, videos["test"])
    return write_training(raw, *([video.dialog for video in videos[split]] for split in ("train", "val")))


def _video(name: str, rng: np.random.Generator) -> Video:
    facts = {key: str(rng.choice(topic.values)) for key, topic in TOPICS.items()}
    topics = [str(topic) for topic in rng.permutation(list(TOPICS))]
    topics.insert(max(0, topics.index("name") - int(rng.integers(2))), "naming")  # within the history that is read
    turns = [
        {"question": f"may i call them {facts['name']} ?", "answer": f"{facts['name']} ? yes , {facts['name']} ."}
        if topic == "naming"
        else {"question": TOPICS[topic].question, "answer": TOPICS[topic].answer.format(facts[topic])}
        for topic in topics
    ]
    seconds = round(rng.uniform(10, 30), 1)
    start = rng.uniform(0, 0.6)
    event = round(start * seconds, 1), round((start + rng.uniform(0.25, 0.4)) * seconds, 1)
    caption, summary = f"the {facts['place']} , with a {facts['place']} door .", f"a day in the {facts['place']} ."
    dialog = {"image_id": name, "caption": caption, "summary": summary, "dialog": turns}
    return Video(name, seconds, event, facts, topics, dialog)


def _rows(
    video: Video, stream: str, patterns: dict[tuple[str, str], np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    bounds = (6, 12) if stream == "sam" else (12, 40)
    count = round(video.seconds / 0.48) if stream == "vggish" else int(rng.integers(*bounds))
    rows = 0.3 * rng.normal(size=(count, WIDTHS[stream]))
    times = (np.arange(count) + 0.5) / count * video.seconds
    for name, topic in TOPICS.items():
        if topic.source == stream:
            during = (video.event[0] <= times) & (times < video.event[1]) if name == "event" else slice(None)
            rows[during] += (2 if name == "event" else 1) * patterns[name, video.facts[name]]
    return rows.astype(np.float32)


def _asked(video: Video, topic: str) -> Asked:
    """A test question with six references, of which the second is the exact answer."""
    value = video.facts[topic]
    answer = TOPICS[topic].answer.format(value)
    ways = [f"{value} .", answer, f"i think {answer}", f"well , {answer}", f"{value} , it seems .", f"clearly {answer}"]
    return Asked(video.dialog, video.topics.index(topic), ways)


def _write_dstc10(raw: Path, videos: list[Video]) -> None:
    """Write DSTC10's files: no captions, and every question is about the event, whose time is the gold span."""
    questions, references = [], []
    for video in videos:
        asked = _asked(video, "event")._replace(dialog={"image_id": video.name, "dialog": video.dialog["dialog"]})
        questions.append(asked.up_to_it(UNDISCLOSED))
        references.append(asked.up_to_it(asked.references, reason=[{"timestamp": video.event, "sentence": ""}]))
    write_dialogs(raw / "test_set4DSTC10-AVSD.json", questions)
    write_dialogs(raw / "test_set4DSTC10-AVSD_multiref+reason.json", references)
