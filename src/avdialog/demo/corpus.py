"""A synthetic corpus in the organisers' file formats.

Each kind of question has one source that decides its answer. The sources are drawn independently and no dialog asks
anything twice, so nothing else gives an answer away.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avdialog.files.atomic import write_json, write_text
from avdialog.files.dialogs import UNDISCLOSED

WIDTHS = {"i3d_rgb": 32, "i3d_flow": 32, "sam": 16, "vggish": 16}


class Topic(NamedTuple):
    source: str  # a stream, "caption" or "history"
    question: str
    answer: str
    values: list[str]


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


def write_corpus(data: Path, train: int = 1200, val: int = 40, test: int = 280) -> list[str]:
    """Write `raw/` and `features/` under `data`, with so many videos in each split. Give the training text."""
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
            folder = data / "features" / (stream + "_testset" * (split == "test"))
            folder.mkdir(parents=True, exist_ok=True)
            for video in theirs:
                np.save(folder / f"{video.name}.npy", _rows(video, stream, patterns, rng))

    raw = data / "raw"
    write_json(raw / "train_set4DSTC7-AVSD.json", _file([video.dialog for video in videos["train"]]))
    write_json(raw / "valid_set4DSTC7-AVSD.json", _file([video.dialog for video in videos["val"]]))
    write_text(raw / "duration_demo.csv", "".join(f"{video.name}.mp4 {video.seconds}\n" for video in videos["test"]))
    for dstc in (7, 8):
        asked = [(video, list(TOPICS)[(n + dstc) % len(TOPICS)]) for n, video in enumerate(videos["test"])]
        write_json(raw / f"test_set4DSTC{dstc}-AVSD.json", _file([_up_to(*pair, UNDISCLOSED) for pair in asked]))
        write_json(raw / f"test_set4DSTC{dstc}-AVSD_multiref.json", _coco_references(asked))
    _write_dstc10(raw, videos["test"])
    return [text for video in videos["train"] for text in _utterances(video.dialog)]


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
    count = (
        round(video.seconds / 0.48)
        if stream == "vggish"
        else int(rng.integers(*((6, 12) if stream == "sam" else (12, 40))))
    )
    rows = 0.3 * rng.normal(size=(count, WIDTHS[stream]))
    times = (np.arange(count) + 0.5) / count * video.seconds
    for name, topic in TOPICS.items():
        if topic.source == stream:
            during = (video.event[0] <= times) & (times < video.event[1]) if name == "event" else slice(None)
            rows[during] += (2 if name == "event" else 1) * patterns[name, video.facts[name]]
    return rows.astype(np.float32)


def _file(dialogs: list[dict[str, Any]]) -> dict[str, Any]:
    return {"type": "scene_aware_dialog", "version": "synthetic", "dialogs": dialogs}


def _up_to(video: Video, topic: str, answer: Any, **more: Any) -> dict[str, Any]:
    *history, last = video.dialog["dialog"][: video.topics.index(topic) + 1]
    return video.dialog | {"dialog": [*history, last | {"answer": answer, **more}]}


def _references(video: Video, topic: str) -> list[str]:
    """Six ways to say it, the exact answer second."""
    value = video.facts[topic]
    answer = TOPICS[topic].answer.format(value)
    return [f"{value} .", answer, f"i think {answer}", f"well , {answer}", f"{value} , it seems .", f"clearly {answer}"]


def _coco_references(asked: list[tuple[Video, str]]) -> dict[str, Any]:
    images = [
        {"name": f"{video.name}_{video.topics.index(topic)}", "id": n} for n, (video, topic) in enumerate(asked, 1)
    ]
    captions = [(n, text) for n, pair in enumerate(asked, 1) for text in _references(*pair)]
    return {
        "images": images,
        "annotations": [{"image_id": n, "id": k, "caption": text} for k, (n, text) in enumerate(captions, 1)],
    }


def _write_dstc10(raw: Path, videos: list[Video]) -> None:
    """Every question here is about the event, whose time is the gold span. As in DSTC10, there are no captions."""

    def uncaptioned(dialog: dict[str, Any]) -> dict[str, Any]:
        return {"image_id": dialog["image_id"], "dialog": dialog["dialog"]}

    questions = [uncaptioned(_up_to(video, "event", UNDISCLOSED)) for video in videos]
    references = [
        uncaptioned(_up_to(v, "event", _references(v, "event"), reason=[{"timestamp": v.event, "sentence": ""}]))
        for v in videos
    ]
    write_json(raw / "test_set4DSTC10-AVSD.json", _file(questions))
    write_json(raw / "test_set4DSTC10-AVSD_multiref+reason.json", _file(references))


def _utterances(dialog: dict[str, Any]) -> Iterator[str]:
    yield from (dialog["caption"], dialog["summary"])
    for turn in dialog["dialog"]:
        yield from turn.values()
