"""Text to token ids and back, with the state tokens added."""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.config.settings import Settings
from avdialog.dialog.time import Stretch
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.hub import load_tokenizer

PLACEHOLDER = "<place_holder>"
ADDED_TOKENS = [PLACEHOLDER, "<s0>", "<s1>", "<s2>", "<s3>", "<s4>", "<s5>"]


class TokenDialog(NamedTuple):
    """A dialog as token ids."""

    questions: list[list[int]]
    answers: list[list[int] | None]
    caption: list[int]
    summary: list[int]
    stretch: Stretch = Stretch(0, 0)  # of the video, for a prompt that states its times
    instruction: str = ""  # what a video-language model is told after the frames


class Vocabulary:
    """A backbone's tokenizer with our tokens added, in which users' text never becomes a special token."""

    def __init__(self, tokenizer: Any, state_tokens: Sequence[str] = ()) -> None:
        added = list(dict.fromkeys([*ADDED_TOKENS, *state_tokens]))
        tokenizer.add_tokens(added, special_tokens=True)
        self.tokenizer = tokenizer
        self.added_ids = [self.id(token) for token in added]
        self._plain = copy.deepcopy(tokenizer.backend_tokenizer)
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.encode_special_tokens = True  # text that spells </s> stays text
        self._known: dict[str, list[int]] = {}  # the ids of the datasets' texts

    @classmethod
    def load(cls, settings: Settings, folder: Path | None = None) -> "Vocabulary":
        """The vocabulary of the backbone that the settings name, or of a run's copy in `folder`."""
        tokenizer = load_tokenizer(str(folder or settings.backbone.name))
        if not folder:
            _refuse_words_as_state_tokens(tokenizer, settings)
        return cls(tokenizer, settings.state_tokens)

    def __len__(self) -> int:
        return len(self.tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer, "added": self.tokenizer.convert_ids_to_tokens(self.added_ids)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickled tokenizer forgets `encode_special_tokens`.
        Vocabulary.__init__(self, state["tokenizer"], state["added"])

    def id(self, token: str) -> int:
        return self.tokenizer.convert_tokens_to_ids(token)

    def encode(self, text: str) -> list[int]:
        if text in self._known:
            return list(self._known[text])
        return self._plain.encode(text, add_special_tokens=False).ids

    def remember(self, dialogs: Iterable[Dialog]) -> None:
        """Tokenise the dialogs' texts at once, on all cores, so that no epoch need do it again."""
        texts = set()
        for dialog in dialogs:
            texts.update([dialog.caption, dialog.summary])
            for turn in dialog.turns:
                texts.update([turn.question, turn.answer or ""])
        new = list(texts - self._known.keys())
        for text, encoding in zip(new, self._plain.encode_batch_fast(new, add_special_tokens=False), strict=True):
            self._known[text] = encoding.ids

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and where in the text each one ends."""
        encoding = self._plain.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def encode_dialog(self, dialog: Dialog) -> TokenDialog:
        return TokenDialog(
            [self.encode(turn.question) for turn in dialog.turns],
            [None if turn.answer is None else self.encode(turn.answer) for turn in dialog.turns],
            self.encode(dialog.caption),
            self.encode(dialog.summary),
        )

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text as spelled, untidied: the scores depend on the data's spacing."""
        return self._plain.decode(list(ids), skip_special_tokens=skip_special_tokens)


def _refuse_words_as_state_tokens(tokenizer: Any, settings: Settings) -> None:
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    words = tokenizer.get_vocab().keys() - special - set(ADDED_TOKENS)
    for token in settings.state_tokens:
        if token in words:
            raise UserError(f"The state token {token} is an ordinary word to {settings.backbone.name}. Try <{token}>.")
