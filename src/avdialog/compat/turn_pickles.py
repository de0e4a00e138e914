"""Reading the published program's pickles, one for each turn, back into dialogs."""

import io
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from avdialog.config.settings import Split
from avdialog.data.vocabulary import Vocabulary
from avdialog.errors import UserError
from avdialog.files.formats import read_pickle
from avdialog.files.hub import load_tokenizer
from avdialog.tasks.avsd import AvsdTask
from avdialog.tasks.avsd_format import UNDISCLOSED
from avdialog.tasks.base import Dialog, Turn

TOKENIZER = "facebook/bart-base"
STREAM_KEYS = {"i3d_rgb": "i3d_rgb", "i3d_flow": "i3d_flow", "sam": "sam", "vggish": "vgg"}


def _storage_from_bytes(data: bytes) -> Any:
    """Load a tensor's storage safely. Torch's own loader runs a second, unrestricted unpickling here."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError("a tensor in it is damaged, or asks for something that is not allowed") from error


def _plain_dtype(*arguments: Any) -> np.dtype:
    dtype = np.dtype(*arguments)
    if dtype.kind not in "fiub":
        raise ValueError(f"it holds an array of {dtype}, not of numbers")
    return dtype


class _Array:
    """Stands for `numpy.ndarray`, which called directly could read any memory as objects."""


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0)


_numpy: Any = np._core  # type: ignore[attr-defined]
_ALLOWED = {
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch.storage._load_from_bytes": _storage_from_bytes,
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": _plain_dtype,
    "numpy.ndarray": _Array,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 writes bytes
    **{f"numpy.{core}.multiarray._reconstruct": _empty_array for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _numpy.numeric._frombuffer for core in ("core", "_core")},
}


def turn_files(folder: Path) -> list[Path]:
    files = sorted((path for path in folder.glob("*.pkl") if path.stem.isdecimal()), key=lambda path: int(path.stem))
    if not files:
        raise UserError(f"{folder} holds no pickles named 1.pkl, 2.pkl and so on.")
    if (lacking := int(files[-1].stem) - len(files)) > 0:
        raise UserError(f"{folder} goes up to {files[-1].name}, but {lacking} of the pickles before it are missing.")
    return files


def read_turn(path: Path) -> dict[str, Any]:
    turn = read_pickle(path, _ALLOWED)
    fields = turn if isinstance(turn, dict) else {}
    if "vid" not in fields or not all(torch.is_tensor(fields.get(key)) for key in ("input_ids", "lm_labels")):
        raise UserError(
            f"{path} is not a turn of the published program: it needs the tensors input_ids and lm_labels, and vid."
        )
    return turn


class TurnPicklesTask(AvsdTask):
    """AVSD from a folder of pickles. A split that is a file is read as ordinary dialogs."""

    def read(self, source: Path) -> Iterable[Dialog]:
        return _read_pickles(source, self.file_split) if source.is_dir() else super().read(source)


def _read_pickles(source: Path, split: Split) -> Iterator[Dialog]:
    """The folder's dialogs, with consecutive turns joined into one."""
    vocabulary = Vocabulary(load_tokenizer(TOKENIZER))
    current = None
    for path in turn_files(source):
        dialog = _as_dialog(path, vocabulary)
        history = dialog.turns[:-1] if split != "test" else ()
        if current and history and _same_video(current, dialog) and current.turns[-len(history) :] == history:
            current = replace(current, turns=(*current.turns, dialog.turns[-1]))
            continue
        if current:
            yield current
        current = dialog
    if current:
        yield current


def _same_video(first: Dialog, second: Dialog) -> bool:
    return (first.video, first.caption, first.summary) == (second.video, second.caption, second.summary)


def _as_dialog(path: Path, vocabulary: Vocabulary) -> Dialog:
    """`<s> <s4> [caption </s>] (</s> question </s> answer)* </s> <s5> question </s>`, taken apart."""
    turn = read_turn(path)
    end, states = vocabulary.tokenizer.eos_token_id, vocabulary.added_ids
    pieces: list[list[int]] = [[]]
    for token in turn["input_ids"].flatten().tolist()[1:]:
        if token == end:
            pieces.append([])
        elif token not in states:
            pieces[-1].append(token)
    caption, utterances = pieces[0], pieces[2 if pieces[0] else 1 : -1]
    if len(utterances) % 2 == 0 or min(turn["input_ids"].flatten().tolist()) < 0:
        raise UserError(f"{path}: input_ids is not a caption, rounds of history and a question.")
    labels = [token for token in turn["lm_labels"].flatten().tolist() if token not in (end, -100)]
    texts = [vocabulary.decode(ids) for ids in [*utterances, labels]]
    turns = tuple(Turn(q, None if a == UNDISCLOSED else a) for q, a in zip(texts[::2], texts[1::2], strict=True))
    caption_text, summary = _caption_and_summary(caption, vocabulary)
    return Dialog(str(turn["vid"]), turns, caption_text, summary, len(turns) - 1, partial(_streams, path))


def _caption_and_summary(ids: list[int], vocabulary: Vocabulary) -> tuple[str, str]:
    """Split ids that were tokenised apart and joined, at a cut where tokenising gives the same ids again."""
    for cut in range(len(ids), -1, -1):
        caption, summary = vocabulary.decode(ids[:cut]), vocabulary.decode(ids[cut:])
        if vocabulary.encode(caption) + vocabulary.encode(summary) == ids:
            return caption, summary
    return vocabulary.decode(ids), ""


def _streams(path: Path) -> dict[str, np.ndarray]:
    turn = read_turn(path)
    return {name: np.asarray(turn[key]) for name, key in STREAM_KEYS.items() if turn.get(key) is not None}
