"""The two sides of the speed benchmark. Both read the same examples from the same store."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BartForConditionalGeneration, GenerationConfig

from avdialog.config.settings import Settings
from avdialog.data.batch import Batch
from avdialog.data.plan import plan
from avdialog.data.preprocess import Source
from avdialog.evaluation.answerer import ModelAnswerer
from avdialog.evaluation.datasets import open_split
from avdialog.evaluation.exam import Exam
from avdialog.files.hub import load_weights
from avdialog.models import kernels, onednn
from avdialog.models.attention import mean_probabilities
from avdialog.models.build import Blueprint
from avdialog.models.devices import autocast, start_accelerator
from avdialog.models.layers import GroupedLinear
from avdialog.training.engine import Engine
from avdialog.training.optimizer import make_optimizer
from avdialog.training.steps import Steps
from benchmarks.workload import peak_megabytes

ANSWER_TOKENS = 12


class Contestant:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = torch.device("cpu" if settings.cpu else "cuda")
        self.blueprint = Blueprint(settings)
        self.dataset = open_split(Source(settings, settings.dataset, "train"), self.blueprint)

    def timed(self, method: str, *arguments: Any) -> float:
        return self._seconds(lambda: getattr(self, method)(*arguments))

    def peak_megabytes(self) -> float:
        return peak_megabytes() if self.settings.cpu else torch.cuda.max_memory_allocated() / 1e6

    def _seconds(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if not self.settings.cpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def _draw(self, step: int, count: int) -> np.ndarray:
        """The examples of our own step of that number, shuffled."""
        return np.random.default_rng(step).permutation(plan(self.dataset.lengths, self.settings.seed, step, count))


class Baseline(Contestant):
    """Stock BART with no mixer: float32, shuffled batches of 16 padded to the longest, default AdamW, `generate`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        backbone = settings.backbone
        stock: Any = BartForConditionalGeneration
        self.bart = load_weights(stock, backbone.name) if backbone.pretrained else stock(self.blueprint.config)
        self.bart.resize_token_embeddings(
            max(len(self.blueprint.vocabulary), self.bart.config.vocab_size), mean_resizing=False
        )
        self.projections = nn.ModuleList(
            nn.Linear(s.width, self.bart.config.d_model) for s in settings.streams.values()
        )
        self.optimizer = torch.optim.AdamW(
            nn.ModuleList([self.bart, self.projections]).to(self.device).parameters(), lr=1e-5
        )
        # Without the pretrained settings' ban on repeated trigrams, which would only slow it.
        tokens = {"decoder_start_token_id": 2, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
        length = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS + 1}
        self.bart.generation_config = GenerationConfig(num_beams=5, **tokens, **length)

    def train(self, step: int, count: int) -> None:
        self.bart.train()
        for ids in self._draw(step, count).reshape(-1, min(16, count)):
            batch = self._batch(ids)
            loss = self.bart(inputs_embeds=self._embed(batch), attention_mask=batch.mask, labels=batch.labels).loss
            (loss * len(ids) / count).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def answer(self, step: int, count: int) -> None:
        self.bart.eval()
        for index in self._draw(step, count):
            batch = self._batch([index])
            self.bart.generate(inputs_embeds=self._embed(batch), attention_mask=batch.mask)

    def _batch(self, ids: Any) -> Batch:
        return self.blueprint.layout.collate([self.dataset.example(index) for index in ids]).to(self.device)

    def _embed(self, batch: Batch) -> Tensor:
        rows = torch.cat([project(rows) for project, rows in zip(self.projections, batch.streams, strict=True)])
        flat = self.bart.get_input_embeddings()(batch.ids.flatten())
        return flat.index_copy(0, torch.cat(batch.slots), rows).unflatten(0, batch.ids.shape)


class Ours(Contestant):
    """The training engine and the answerer that the commands use, with the full mixer."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.model = self.blueprint.build()
        self.engine = Engine(self.model, settings, start_accelerator(settings.cpu))
        self.questions = Exam.of(self.dataset, settings).questions
        self.flops = 0
        for module in self.model.modules():
            if isinstance(module, nn.Linear | GroupedLinear):
                module.register_forward_hook(self._count_flops)

    def train(self, step: int, count: int, precision: str = "float32") -> None:
        self.engine.precision, self.flops = precision, 0
        self.engine.step(self._batches(step, count), step, 1000)

    def answer(self, step: int, count: int, precision: str = "float32") -> None:
        changes = {"precision": precision, "min_length": ANSWER_TOKENS, "max_length": ANSWER_TOKENS + 1}
        answerer = ModelAnswerer(self.model.eval(), self.settings.decode.model_copy(update=changes), 0)
        answerer.answer([self.questions[index] for index in self._draw(step, count)])

    def last_flops(self) -> int:
        return self.flops

    def mixer_seconds(self, step: int, count: int, precision: str) -> float:
        """All that the mixer adds to that step, run by itself: attention rows, calls, backward pass and update."""
        model, tracker = self.model.train(), self.model.tracker
        assert tracker is not None
        batches = [batch.to(self.device) for batch in self._batches(step, count)]
        width, heads = model.backbone.config.d_model, model.backbone.config.encoder_attention_heads
        inputs = [torch.randn(*batch.ids.shape, width, device=self.device, requires_grad=True) for batch in batches]
        optimizer = make_optimizer(tracker, self.settings.optim)
        optimizer.state = self.engine.optimizer.state

        def replay() -> None:
            for batch, hidden in zip(batches, inputs, strict=True):
                keys = hidden.detach().unflatten(-1, (heads, -1)).transpose(1, 2)
                with autocast(self.device, precision), kernels.fast_kernels(self.device):
                    for layer in model.mixed_layers:
                        rows = mean_probabilities(keys[:, :, :6], keys, batch.mask[:, None], 0.1) if layer else None
                        hidden, call = tracker(hidden, batch, rows, layer == model.mixed_layers[-1])
                (1e-6 * hidden.sum() + sum(loss.sum() for loss in call.mixed.losses.values())).backward()
            nn.utils.clip_grad_value_(tracker.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()

        return self._seconds(replay)

    def matmul_rate(self) -> float:
        """The best float32 rate, in operations a second, of the kernels that torch has here."""
        x, weight = (
            torch.randn(rows, 768, device=self.device) for rows in (2400 if self.settings.cpu else 24000, 3072)
        )
        products = [nn.functional.linear] + [onednn.product] * (
            self.settings.cpu and torch.backends.mkldnn.is_available()
        )
        best = min(self._seconds(lambda product=product: product(x, weight)) for product in products for _ in range(6))  # type: ignore[misc]
        return 2 * x.numel() * len(weight) / best

    def _batches(self, step: int, count: int) -> list[Batch]:
        train = self.settings.train.model_copy(update={"effective_batch": count})
        return Steps([self.dataset], self.settings.model_copy(update={"train": train}))[step]

    def _count_flops(self, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        self.flops += 6 * inputs[0].shape[-1] * output.numel()  # one product forward and two backward
