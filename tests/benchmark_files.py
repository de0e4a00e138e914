"""The demo's corpus in the file formats of SIMMC, MUSIC-AVQA and NExT-QA's multiple choice."""

import csv
import json
from pathlib import Path

import numpy as np

from avdialog.demo.corpus import TOPICS, WIDTHS
from tests.helpers import read, write

FILES = {"train": "train_set4DSTC7-AVSD.json", "val": "valid_set4DSTC7-AVSD.json"}


def stream_questions(split):
    """Each question that only a stream can answer: its video, topic and value."""
    for dialog in read(Path("data/raw", FILES[split]))["dialogs"]:
        for turn in dialog["dialog"]:
            for topic in (t for t in TOPICS.values() if t.source in WIDTHS and t.question == turn["question"]):
                yield (
                    dialog["image_id"],
                    topic,
                    next(v for v in topic.values if topic.answer.format(v) == turn["answer"]),
                )


def nextqa_choice(split):
    rng = np.random.default_rng(0)
    with Path(f"choice_{split}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["video", "question", "answer", "qid", "type", "a0", "a1", "a2", "a3", "a4"])
        for number, (video, topic, value) in enumerate(stream_questions(split)):
            options = rng.permutation(topic.values).tolist()
            kind = "TP" if topic.source == "i3d_flow" else "DO"
            writer.writerow(
                [video, topic.question, options.index(value), number, kind, *map(topic.answer.format, options)]
            )
    return file.name


def music_avqa(split):
    rows = [
        {"video_id": video, "question_id": number, "question_content": topic.question.replace("what", "<W>")}
        | {"templ_values": json.dumps(["what"] * topic.question.count("what")), "anser": value}
        | {"type": json.dumps(["Audio" if topic.source == "vggish" else "Visual", "Counting"])}
        for number, (video, topic, value) in enumerate(stream_questions(split))
    ]
    return write(f"music_{split}.json", rows)


def simmc(split):
    dialogs = read(Path("data/raw", FILES[split]))["dialogs"]
    data = [
        {
            "dialogue_idx": 100 + number,
            "mentioned_object_ids": [771],
            "scene_ids": {"0": dialog["image_id"], "2": f"m_{dialogs[number - 1]['image_id']}"},
            "dialogue": [
                {"turn_idx": n, "transcript": turn["question"], "system_transcript": turn["answer"]}
                | {"transcript_annotated": {"act": "HIDDEN"}, "disambiguation_label": 1}
                | {"system_transcript_annotated": {"act": f"INFORM:{n}", "act_attributes": {"objects": [n, 7]}}}
                for n, turn in enumerate(dialog["dialog"][:4])
            ],
        }
        for number, dialog in enumerate(dialogs)
    ]
    return write(f"simmc_{split}.json", {"dialogue_data": data})


WRITERS = {"nextqa_choice": nextqa_choice, "music_avqa": music_avqa, "simmc": simmc}


def dataset(reader, name="dataset"):
    """Write a benchmark's files, and give the overrides that train on them and test on the validation file."""
    train, val = map(WRITERS[reader], FILES)
    return [f"{name}.reader={reader}", f"{name}.train={train}", f"{name}.val={val}", f"{name}.test={val}"]
