"""The two sides of the speed benchmark. Both read the same batches from the same store."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers import BartForConditionalGeneration, GenerationConfig

from avdialog import change_settings
from avdialog.config.settings import Settings
from avdialog.data.batch import Batch
from avdialog.data.sampler import StepSampler, sample_step
from avdialog.data.store import Source
from avdialog.files.hub import load_weights
from avdialog.inference.generator import Generator
from avdialog.inference.stream_loader import questions_of
from avdialog.models.build import ModelSpec
from avdialog.runtime.devices import best_device, peak_memory, start_accelerator, synchronize
from avdialog.runtime.execution import ATTENTION_BACKENDS, HALF_TYPES, choose_precision, reusing_freed_memory
from avdialog.training.step import Trainer
from benchmarks.splits import open_split
from benchmarks.workload import peak_megabytes

ANSWER_TOKENS = 12


class Contestant:
    """A model that takes the recipe's optimiser steps, and gives answers of a fixed length."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.device = settings, best_device(settings.cpu)
        self.precision = choose_precision(settings.train.precision, self.device)
        self.spec = ModelSpec(settings)
        self.dataset = open_split(Source(settings, "train"), self.spec.layout)
        self.sampler = StepSampler([self.dataset], settings)

    def timed(self, method: str, *arguments: Any) -> float:
        synchronize(self.device)
        start = time.perf_counter()
        getattr(self, method)(*arguments)
        synchronize(self.device)
        return time.perf_counter() - start

    def peak_megabytes(self) -> float:
        return peak_megabytes() if self.device.type == "cpu" else peak_memory(self.device) / 1e6

    def batch_size(self) -> int:
        return self.sampler.batch_size

    def steps(self, first: int, count: int) -> Iterator[tuple[int, list[Batch]]]:
        with closing(self.sampler.load_from(first, self.device)) as loader:
            yield from zip(range(first, first + count), loader, strict=False)

    def question_ids(self, seed: int, count: int) -> np.ndarray:
        """So many questions, longest first."""
        return sample_step(self.dataset.lengths, seed, 0, count)


class Tuned(Contestant):
    """Stock BART with no mixer, run with care: mixed precision, fused AdamW, sorted batches and batched `generate`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        backbone = settings.backbone
        stock: Any = BartForConditionalGeneration
        self.bart = load_weights(stock, backbone.name) if backbone.pretrained else stock(self.spec.config)
        vocabulary = max(len(self.spec.vocabulary), self.bart.config.vocab_size)
        self.bart.resize_token_embeddings(vocabulary, mean_resizing=False)
        self.projections = nn.ModuleList(
            nn.Linear(s.width, self.bart.config.d_model) for s in settings.streams.values()
        )
        self.weights = list(nn.ModuleList([self.bart, self.projections]).to(self.device).parameters())
        self.optimizer = torch.optim.AdamW(self.weights, lr=1e-5, fused=True)
        # Without the pretrained settings' ban on repeated trigrams, which would only slow it.
        tokens = {"decoder_start_token_id": 2, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
        length = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS + 1}
        self.bart.generation_config = GenerationConfig(num_beams=settings.decode.beams, **tokens, **length)

    def train(self, first: int, count: int) -> None:
        self.bart.train()
        for _, batches in self.steps(first, count):
            for batch in batches:
                with self._autocast():
                    loss = self.bart(
                        inputs_embeds=self._embed(batch), attention_mask=batch.mask, labels=batch.labels
                    ).loss
                (loss / len(batches)).backward()
            nn.utils.clip_grad_value_(self.weights, 1)
            self.optimizer.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def answer(self, seed: int, count: int) -> None:
        self.bart.eval()
        ids, size = self.question_ids(seed, count), self.settings.decode.fixed_batch_size
        with self._autocast():
            for start in range(0, count, size):
                examples = [self.dataset.example(index) for index in ids[start : start + size]]
                batch = self.spec.layout.collate(examples).to(self.device)
                self.bart.generate(inputs_embeds=self._embed(batch), attention_mask=batch.mask).tolist()

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        half = HALF_TYPES.get(self.precision)
        with torch.autocast(self.device.type, half, enabled=half is not None), sdpa_kernel(ATTENTION_BACKENDS):
            yield

    def _embed(self, batch: Batch) -> Tensor:
        rows = torch.cat([project(rows) for project, rows in zip(self.projections, batch.streams, strict=True)])
        flat = self.bart.get_input_embeddings()(batch.ids.flatten())
        places = batch.inputs.places[torch.cat(batch.slots)]
        return flat.index_copy(0, places, rows.to(flat.dtype)).unflatten(0, batch.ids.shape)


class Ours(Contestant):
    """The trainer and the answerer that the commands use, with the full mixer."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.trainer = Trainer(self.spec.build(), settings, self.sampler, start_accelerator(settings.cpu))
        self.questions = questions_of(self.dataset, settings).questions
        self.training = ExitStack()  # lasts from one round to the next, as it does from step to step in a run

    def train(self, first: int, count: int) -> None:
        self.training.enter_context(reusing_freed_memory(self.trainer.cpu_speedups))
        for step, batches in self.steps(first, count):
            self.trainer.step(batches, step)

    def answer(self, seed: int, count: int) -> None:
        self.training.close()
        lengths = [f"decode.min_length={ANSWER_TOKENS}", f"decode.max_length={ANSWER_TOKENS + 1}"]
        settings = change_settings(self.settings, lengths)
        settings = settings.model_copy(
            update={"decode": settings.decode.model_copy(update={"precision": self.precision})}
        )
        with self.trainer.evaluating(decoding=True) as model:
            Generator(model, settings).answer([self.questions[index] for index in self.question_ids(seed, count)])

    def profile(self, path: Path) -> None:
        """Write a trace of two steps, for Perfetto or chrome://tracing."""
        with torch.profiler.profile() as profiler:
            self.timed("train", 0, 2)
        profiler.export_chrome_trace(str(path))
