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


class HeldOutQuestion(NamedTuple):
    """A test question: a turn of a dialog, with its references."""

    dialog: dict[str, Any]
    turn: int
    references: list[str]

    def as_dialog(self, answer: Any, **more_fields: Any) -> dict[str, Any]:
        """The dialog up to this question, with `answer` as its last answer."""
        turns = self.dialog["dialog"]
        last = turns[self.turn] | {"answer": answer, **more_fields}
        return self.dialog | {"dialog": [*turns[: self.turn], last]}


def write_dialogs(path: Path, dialogs: list[dict[str, Any]]) -> None:
    write_json(path, {"type": "scene_aware_dialog", "version": "synthetic", "dialogs": dialogs})


def write_training(raw: Path, train: list[dict[str, Any]], val: list[dict[str, Any]]) -> list[str]:
    """Write the training and validation dialogs, and give the training text."""
    write_dialogs(raw / "train_set4DSTC7-AVSD.json", train)
    write_dialogs(raw / "valid_set4DSTC7-AVSD.json", val)
    descriptions = []
    utterances = []
    for dialog in train:
        descriptions += [dialog.get("caption", ""), dialog.get("summary", "")]
        for turn in dialog["dialog"]:
            utterances += [turn["question"], turn["answer"]]
    return descriptions + utterances


def write_test(raw: Path, dstc: int, questions: list[HeldOutQuestion]) -> None:
    """Write the questions of DSTC7 or 8, and their references in COCO's layout."""
    dialogs = [question.as_dialog(UNDISCLOSED) for question in questions]
    write_dialogs(raw / f"test_set4DSTC{dstc}-AVSD.json", dialogs)
    images = []
    annotations: list[dict[str, Any]] = []
    for number, question in enumerate(questions, 1):
        images.append({"name": f"{question.dialog['image_id']}_{question.turn}", "id": number})
        for text in question.references:
            annotations.append({"image_id": number, "id": len(annotations) + 1, "caption": text})
    write_json(raw / f"test_set4DSTC{dstc}-AVSD_multiref.json", {"images": images, "annotations": annotations})


def numbered_video(split: str, number: int) -> str:
    """Such as TR0007, VA0007 or TE0007."""
    return f"{split[:2].upper()}{number:04}"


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
    """A made-up video: what is true of it, and a dialog about it."""

    name: str
    seconds: float
    event: tuple[float, float]  # when the thing falls
    facts: dict[str, str]  # each topic's value
    topics: list[str]  # of each turn
    dialog: dict[str, Any]


Patterns = dict[tuple[str, str], np.ndarray]  # by topic and value: the vector that shows it in the features


def write_corpus(folder: Path, train: int = 1200, val: int = 40, test: int = 280) -> list[str]:
    """Write `data/raw/` and `data/features/`, with so many videos in each split. Give the training text."""
    rng = np.random.default_rng(0)
    patterns = _random_patterns(rng)
    videos = {}
    for split, size in {"train": train, "val": val, "test": test}.items():
        videos[split] = [_random_video(numbered_video(split, number), rng) for number in range(size)]
    for split in videos:
        for stream in WIDTHS:
            features = folder / "data/features" / (f"{stream}_testset" if split == "test" else stream)
            features.mkdir(parents=True, exist_ok=True)
            for video in videos[split]:
                np.save(features / f"{video.name}.npy", _features(video, stream, patterns, rng))

    raw = folder / "data/raw"
    write_text(raw / "duration_demo.csv", "".join(f"{video.name}.mp4 {video.seconds}\n" for video in videos["test"]))
    topics = list(TOPICS)
    for dstc in (7, 8):
        questions = []
        for number, video in enumerate(videos["test"]):
            topic = topics[(number + dstc) % len(topics)]  # so that the two editions ask different things
            questions.append(_held_out_question(video, topic))
        write_test(raw, dstc, questions)
    _write_dstc10(raw, videos["test"])
    train_dialogs = [video.dialog for video in videos["train"]]
    val_dialogs = [video.dialog for video in videos["val"]]
    return write_training(raw, train_dialogs, val_dialogs)


def _random_patterns(rng: np.random.Generator) -> Patterns:
    patterns = {}
    for name, topic in TOPICS.items():
        if topic.source in WIDTHS:
            for value in topic.values:
                patterns[name, value] = rng.normal(size=WIDTHS[topic.source])
    return patterns


def _random_video(name: str, rng: np.random.Generator) -> Video:
    facts = {key: str(rng.choice(topic.values)) for key, topic in TOPICS.items()}
    topics = [str(topic) for topic in rng.permutation(list(TOPICS))]
    # The person is named one or two turns before the name is asked for, which is within the history that is read.
    turns_between = int(rng.integers(2))
    topics.insert(max(0, topics.index("name") - turns_between), "naming")
    turns = [_turn(topic, facts) for topic in topics]

    seconds = round(rng.uniform(10, 30), 1)
    start = rng.uniform(0, 0.6)  # as fractions of the video
    end = start + rng.uniform(0.25, 0.4)
    event = (round(start * seconds, 1), round(end * seconds, 1))
    place = facts["place"]
    dialog = {
        "image_id": name,
        "caption": f"the {place} , with a {place} door .",
        "summary": f"a day in the {place} .",
        "dialog": turns,
    }
    return Video(name, seconds, event, facts, topics, dialog)


def _turn(topic: str, facts: dict[str, str]) -> dict[str, str]:
    if topic == "naming":
        name = facts["name"]
        return {"question": f"may i call them {name} ?", "answer": f"{name} ? yes , {name} ."}
    return {"question": TOPICS[topic].question, "answer": TOPICS[topic].answer.format(facts[topic])}


def _features(video: Video, stream: str, patterns: Patterns, rng: np.random.Generator) -> np.ndarray:
    """Noise, plus the pattern of each fact that the stream shows. The event's is there only while it lasts."""
    if stream == "vggish":
        count = round(video.seconds / 0.48)
    elif stream == "sam":
        count = int(rng.integers(6, 12))
    else:
        count = int(rng.integers(12, 40))
    features = 0.3 * rng.normal(size=(count, WIDTHS[stream]))
    times = (np.arange(count) + 0.5) / count * video.seconds
    for name, topic in TOPICS.items():
        if topic.source != stream:
            continue
        pattern = patterns[name, video.facts[name]]
        if name == "event":
            start, end = video.event
            features[(start <= times) & (times < end)] += 2 * pattern
        else:
            features += pattern
    return features.astype(np.float32)


def _held_out_question(video: Video, topic: str) -> HeldOutQuestion:
    """A test question with six references, of which the second is the exact answer."""
    value = video.facts[topic]
    answer = TOPICS[topic].answer.format(value)
    references = [
        f"{value} .",
        answer,
        f"i think {answer}",
        f"well , {answer}",
        f"{value} , it seems .",
        f"clearly {answer}",
    ]
    return HeldOutQuestion(video.dialog, video.topics.index(topic), references)


def _write_dstc10(raw: Path, videos: list[Video]) -> None:
    """Write DSTC10's files: no captions, and every question is about the event, whose time is the gold span."""
    dialogs = []
    references = []
    for video in videos:
        without_captions = {"image_id": video.name, "dialog": video.dialog["dialog"]}
        question = _held_out_question(video, "event")._replace(dialog=without_captions)
        reason = [{"timestamp": video.event, "sentence": ""}]
        dialogs.append(question.as_dialog(UNDISCLOSED))
        references.append(question.as_dialog(question.references, reason=reason))
    write_dialogs(raw / "test_set4DSTC10-AVSD.json", dialogs)
    write_dialogs(raw / "test_set4DSTC10-AVSD_multiref+reason.json", references)
