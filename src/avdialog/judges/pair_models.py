"""The local judge's two models, each of which reads a pair of texts."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

from avdialog.files.hub import from_pretrained, load_weights
from avdialog.progress import progress_bar
from avdialog.runtime.devices import best_device

MAX_TOKENS = 512  # of a pair; the longer text loses its end
BATCH_TOKENS = 2048

Pair = tuple[str, str]


class PairModel:
    """A cross-encoder at a fixed revision. It remembers its logits, as systems often give the same answer."""

    def __init__(self, name: str, revision: str) -> None:
        self.tokenizer = from_pretrained(AutoTokenizer.from_pretrained, name, revision=revision)
        model = load_weights(AutoModelForSequenceClassification, name, revision=revision)
        self.model = model.to(best_device(cpu=False))
        self.known: dict[Pair, np.ndarray] = {}

    def __getitem__(self, pair: Pair) -> np.ndarray:
        """The logits of a pair that has been run."""
        return self.known[pair]

    @torch.inference_mode()
    def run(self, pairs: Sequence[Pair]) -> None:
        """Run those that are new. Only pairs of one length share a batch, so there is no padding."""
        by_length: dict[int, list[Pair]] = {}
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self.known]
        for pair in new:
            by_length.setdefault(self._encode([pair]).input_ids.shape[1], []).append(pair)
        with progress_bar("Judging", "pair", total=len(new)) as bar:
            for length, same_length in by_length.items():
                size = max(1, BATCH_TOKENS // length)
                for start in range(0, len(same_length), size):
                    batch = same_length[start : start + size]
                    logits = self.model(**self._encode(batch).to(self.model.device)).logits
                    self.known.update(zip(batch, logits.double().cpu().numpy(), strict=True))
                    bar.update(len(batch))

    def _encode(self, pairs: Sequence[Pair]) -> BatchEncoding:
        firsts, seconds = zip(*pairs, strict=True)
        # An answer that spells [SEP] stays text.
        options = {"truncation": True, "max_length": MAX_TOKENS, "split_special_tokens": True}
        return self.tokenizer(list(firsts), list(seconds), return_tensors="pt", **options)
