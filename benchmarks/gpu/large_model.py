"""LoRA on `qwen_vl_7b` at full size, beside stock `transformers` and `peft`.

Both sides take the same steps in the same precision, from made-up tokens of the vision tower, which neither runs.
"""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import torch.nn.functional as F
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from avdialog import load_settings
from avdialog.config.settings import TOWER_SHAPED_BY, Settings
from avdialog.data.batch import IGNORED, Batch
from avdialog.data.extracted import FeaturesRecord, Origin, write_extracted
from avdialog.runtime.devices import release_memory, start_accelerator, synchronize
from avdialog.runtime.execution import computing
from avdialog.runtime.memory import halved, is_out_of_memory
from avdialog.training.step import Trainer
from benchmarks.contestants import Contestant
from benchmarks.gpu.rows import Row, Setup
from benchmarks.workload import dialogs, made_up_texts, spread, with_range
from tests.video_models import QWEN_TEXT, QWEN_VIDEO, SPECIAL, template

AIM = "10,000 on an H100"
WARM_UP = 2  # steps
VIDEO_SECONDS = 30

# The language model of Qwen2.5-VL-7B.
FULL = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
FULL |= {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 128000}
FULL_ROTARY = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
TINY = ["extract.video={frames = 2, size = 56}", "streams.video.width=32", "train.effective_batch=2"]


def large_model(setup: Setup) -> Iterator[Row]:
    settings = write_workload(setup.is_tiny, [f"cpu={setup.device == 'cpu'}", *setup.overrides])
    steps = WARM_UP + (1 if setup.is_tiny else 8)

    side: Side = Ours(settings)
    ours = side.tokens_per_second(steps)
    batch_size = side.sampler.batch_size
    yield Row("qwen_vl_7b with LoRA: tokens a second", with_range(ours, ",.0f"), AIM, side.describe())
    del side
    release_memory()

    side = Stock(settings, batch_size)
    stock = side.tokens_per_second(steps)
    details = f"ours is {ours['median'] / stock['median']:.2f} times as fast; {side.describe()}"
    yield Row("the same by stock transformers and peft", with_range(stock, ",.0f"), "", details)


class Side(Contestant, ABC):
    """A model whose random weights are drawn on the device, where that takes seconds and not minutes."""

    recomputes = False

    @abstractmethod
    def step(self, batches: list[Batch], step: int) -> None:
        """One optimiser step."""

    def tokens_per_second(self, steps: int) -> dict[str, float]:
        """Over the steps after the warm-up, with the loading of their batches. Padding does not count."""
        rates = []
        start = time.perf_counter()
        for step, batches in self.steps(0, steps):
            self.step(batches, step)
            synchronize(self.device)
            end = time.perf_counter()
            rates.append(sum(int(batch.mask.sum()) for batch in batches) / (end - start))
            start = end
        return spread(rates[WARM_UP:])

    def describe(self) -> str:
        sampler = self.sampler
        return (
            f"{self.precision}; steps of {sampler.effective_batch} dialogs of {sampler.lengths.mean():,.0f} tokens, in "
            f"batches of {sampler.batch_size}; layers computed {'twice' if self.recomputes else 'once'}"
        )


class Ours(Side):
    """The trainer that `train.py` uses."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        with self.device:
            model = self.spec.build()
        self.trainer = Trainer(model, settings, self.sampler, start_accelerator(settings.cpu))

    def step(self, batches: list[Batch], step: int) -> None:
        self.trainer.step(batches, step)
        self.recomputes = self.trainer.recomputes


class Stock(Side):
    """The library's model, run with care: fused attention and AdamW, sorted batches, and logits for answers alone."""

    def __init__(self, settings: Settings, batch_size: int) -> None:
        super().__init__(settings)
        self.sampler.batch_size = batch_size
        lora = settings.backbone.lora
        adapters = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=r".*language_model.*_proj"
        )
        with self.device:
            model = AutoModelForImageTextToText.from_config(self.spec.config, dtype=getattr(torch, self.spec.dtype))
            self.model: Any = peft.get_peft_model(model, adapters).train()
            self.sound = nn.Linear(settings.streams["sound"].width, settings.streams["video"].width)
        self.weights = [each for each in (*self.model.parameters(), *self.sound.parameters()) if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=settings.optim.lr, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "float16")

    def tokens_per_second(self, steps: int) -> dict[str, float]:
        """Out of memory, it starts over as a user would, and as ours does: with half the batch, or else recomputing."""
        while True:
            try:
                return super().tokens_per_second(steps)
            except RuntimeError as error:
                if self.recomputes or not is_out_of_memory(error):
                    raise
            self.optimizer.zero_grad()
            release_memory()
            if self.sampler.batch_size > 1:
                self.sampler.batch_size = halved(self.sampler.batch_size)
            else:
                self.model.activation_checkpointing_enable()
                self.recomputes = True

    def step(self, batches: list[Batch], step: int) -> None:
        for batch in batches:
            self.scaler.scale(self._loss(batch) / len(batches)).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.weights, 1)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _loss(self, batch: Batch) -> Tensor:
        """Padding comes last, so it needs no mask, and without one the library can use FlashAttention."""
        answers = (batch.labels != IGNORED).any(0).nonzero()[:, 0]
        with computing(self.device, self.precision, cpu_speedups=False):
            inputs = {"inputs_embeds": self._embed(batch), "position_ids": batch.rotary}
            logits = self.model(**inputs, logits_to_keep=answers, use_cache=False).logits
            return F.cross_entropy(logits.flatten(0, 1), batch.labels[:, answers].flatten())

    def _embed(self, batch: Batch) -> Tensor:
        flat = self.model.get_input_embeddings()(batch.ids.flatten())
        streams = dict(zip(self.settings.streams, batch.streams, strict=True))
        streams["sound"] = self.sound(streams["sound"])
        rows = torch.cat([each.to(flat.dtype) for each in streams.values()])
        return flat.index_copy(0, batch.inputs.places[torch.cat(batch.slots)], rows).unflatten(0, batch.ids.shape)


def write_workload(is_tiny: bool, overrides: list[str]) -> Settings:
    """The preset on a backbone without weights and one step's made-up dialogs, all in the current folder."""
    _write_backbone(QWEN_TEXT | {"vocab_size": 500} if is_tiny else FULL | {"rope_parameters": FULL_ROTARY})
    files = ["backbone.name=qwen", "backbone.pretrained=false", "dataset.train=dialogs.json", "dataset.features=."]
    settings = load_settings("qwen_vl_7b", [*files, "train.epochs=100", *(TINY if is_tiny else []), *overrides])
    chosen, _ = dialogs(settings.train.effective_batch or 1, made_up=True)
    Path("dialogs.json").write_text(json.dumps({"dialogs": chosen}))

    tower, sound = settings.extractors["video"], settings.extractors["sound"]
    origins = {
        "video": Origin(**tower.model_dump(include={"kind", "model", *TOWER_SHAPED_BY})),
        "sound": Origin(**sound.model_dump(include={"kind", "model", "seconds"})),
    }
    # A token is 28 × 28 pixels of two frames.
    counts = {"video": tower.frames // 2 * (tower.size // 28) ** 2, "sound": int(VIDEO_SECONDS / sound.seconds)}
    rng = np.random.default_rng(0)
    for name, origin in origins.items():
        Path(name).mkdir()
        for video in (dialog["image_id"] for dialog in chosen):
            rows = rng.standard_normal((counts[name], settings.streams[name].width), np.float32)
            record = FeaturesRecord(
                origin=origin, source=video, file=None, seconds=VIDEO_SECONDS, times=None, text=None
            )
            write_extracted(Path(name, f"{video}.npz"), rows, record)
    return settings


def _write_backbone(text: dict[str, Any]) -> None:
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(
        [*made_up_texts(), *["user", "assistant"] * 2], special_tokens=SPECIAL, show_progress=False
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<|im_end|>")
    tokenizer.chat_template = template(QWEN_VIDEO, "\n", "")
    tokenizer.save_pretrained("qwen")
    text = text | {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "tokens_per_second": 2}
    config = AutoConfig.for_model("qwen2_5_vl", text_config=text, vision_config=vision, tie_word_embeddings=False)
    config.save_pretrained("qwen")
