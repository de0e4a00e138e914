"""Reading the published program's pickles, one for each turn, back into dialogs."""

import io
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from avdialog.data.batch import IGNORED
from avdialog.data.vocabulary import Vocabulary
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.formats import read_pickle
from avdialog.files.hub import load_tokenizer
from avdialog.tasks.avsd import AvsdTask
from avdialog.tasks.avsd_format import UNDISCLOSED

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
    """Stands for numpy's `_reconstruct`: the pickle goes on to fill the array that this gives."""
    return np.empty(0)


_numpy: Any = np._core  # type: ignore[attr-defined]
_ALLOWED = {
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch.storage._load_from_bytes": _storage_from_bytes,
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": _plain_dtype,
    "numpy.ndarray": _Array,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 writes bytes
    # numpy 1 calls the module `core`, and numpy 2 `_core`.
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy.core.numeric._frombuffer": _numpy.numeric._frombuffer,
    "numpy._core.numeric._frombuffer": _numpy.numeric._frombuffer,
}


def turn_files(folder: Path) -> list[Path]:
    """The folder's numbered pickles, in order."""
    files = [path for path in folder.glob("*.pkl") if path.stem.isdecimal()]
    files.sort(key=lambda path: int(path.stem))
    if not files:
        raise UserError(f"{folder} holds no pickles named 1.pkl, 2.pkl and so on.")
    missing = int(files[-1].stem) - len(files)
    if missing > 0:
        raise UserError(f"{folder} goes up to {files[-1].name}, but {missing} of the pickles before it are missing.")
    return files


def read_turn(path: Path) -> dict[str, Any]:
    turn = read_pickle(path, _ALLOWED)
    fields = turn if isinstance(turn, dict) else {}
    has_tensors = torch.is_tensor(fields.get("input_ids")) and torch.is_tensor(fields.get("lm_labels"))
    if "vid" not in fields or not has_tensors:
        raise UserError(
            f"{path} is not a turn of the published program: it needs the tensors input_ids and lm_labels, and vid."
        )
    return turn


class TurnPicklesTask(AvsdTask):
    """AVSD from a folder of pickles. A split that is a file is read as ordinary dialogs."""

    def read(self, source: Path) -> Iterable[Dialog]:
        if source.is_dir():
            return self._read_pickles(source)
        return super().read(source)

    def _read_pickles(self, folder: Path) -> list[Dialog]:
        """The folder's dialogs. Consecutive turns are joined into one dialog, except in a test split."""
        vocabulary = Vocabulary(load_tokenizer(TOKENIZER))
        dialogs: list[Dialog] = []
        for path in turn_files(folder):
            dialog = _as_dialog(path, vocabulary)
            if dialogs and self.split != "test" and _continues(dialogs[-1], dialog):
                dialogs[-1] = replace(dialogs[-1], turns=(*dialogs[-1].turns, dialog.last))
            else:
                dialogs.append(dialog)
                self.features[dialog.video] = partial(_streams, path)
        return dialogs


def _continues(earlier: Dialog, later: Dialog) -> bool:
    """Whether `later` is the next turn of `earlier`: about the same video, with its last turns as history."""
    if (earlier.video, earlier.caption, earlier.summary) != (later.video, later.caption, later.summary):
        return False
    history = later.turns[:-1]
    return len(history) > 0 and earlier.turns[-len(history) :] == history


def _as_dialog(path: Path, vocabulary: Vocabulary) -> Dialog:
    """`<s> <s4> [caption </s>] (</s> question </s> answer)* </s> <s5> question </s>`, taken apart."""
    turn = read_turn(path)
    input_ids = turn["input_ids"].flatten().tolist()
    end = vocabulary.tokenizer.eos_token_id
    state_tokens = vocabulary.added_ids
    pieces: list[list[int]] = [[]]  # what stands between the </s>
    for token in input_ids[1:]:
        if token == end:
            pieces.append([])
        elif token not in state_tokens:
            pieces[-1].append(token)
    caption_ids = pieces[0]
    first_utterance = 2 if caption_ids else 1  # a caption's own </s> leaves an empty piece after it
    utterances = pieces[first_utterance:-1]
    if len(utterances) % 2 == 0 or min(input_ids) < 0:
        raise UserError(f"{path}: input_ids is not a caption, rounds of history and a question.")

    labels = [token for token in turn["lm_labels"].flatten().tolist() if token not in (end, IGNORED)]
    texts = [vocabulary.decode(ids) for ids in [*utterances, labels]]
    turns = []
    for question, answer in zip(texts[::2], texts[1::2], strict=True):
        turns.append(Turn(question, None if answer == UNDISCLOSED else answer))
    caption, summary = _caption_and_summary(caption_ids, vocabulary)
    return Dialog(str(turn["vid"]), tuple(turns), caption, summary, first_asked=len(turns) - 1)


def _caption_and_summary(ids: list[int], vocabulary: Vocabulary) -> tuple[str, str]:
    """The two texts whose ids the published program joined. The cut is the last that gives the same ids again."""
    for cut in range(len(ids), -1, -1):
        caption = vocabulary.decode(ids[:cut])
        summary = vocabulary.decode(ids[cut:])
        if vocabulary.encode(caption) + vocabulary.encode(summary) == ids:
            return caption, summary
    return vocabulary.decode(ids), ""


def _streams(path: Path) -> dict[str, np.ndarray]:
    turn = read_turn(path)
    return {name: np.asarray(turn[key]) for name, key in STREAM_KEYS.items() if turn.get(key) is not None}
