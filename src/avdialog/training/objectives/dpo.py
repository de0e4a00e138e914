"""Direct preference optimisation (Rafailov et al., 2023), on pairs of a better and a worse case.

    loss = -log sigmoid(β · (better - worse)),    where each is log p(answer) - log p_reference(answer).

The worse case is a rejected answer to the same prompt. Where there is none, it is the right answer again, with one
stream taken from another video: a model that ignores the stream cannot tell the two apart.
"""

import logging
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from avdialog.config.settings import Settings
from avdialog.data.arrays import resample
from avdialog.data.batch import Batch, Example
from avdialog.data.dataset import DialogDataset
from avdialog.data.sampler import Draw, StepSampler
from avdialog.data.stretches import clip_of
from avdialog.dialog.messages import parse_replies, right_reply
from avdialog.errors import UserError
from avdialog.models.mst_mixer import Model
from avdialog.models.outputs import Losses
from avdialog.training.objectives.policy import PolicyObjective, branch_of_labels
from avdialog.training.objectives.supervised import Counts

log = logging.getLogger(__name__)

BETTER = 1
WORSE = -1
NEITHER = 0


class Dpo(PolicyObjective):
    """`train.objective = dpo`. An example's target `signs` has each answer's side, and `opens` marks a pair's first."""

    reads_rejected = True

    def __init__(self, model: Model, settings: Settings, sampler: StepSampler) -> None:
        super().__init__(model, settings, sampler)
        self.dpo = settings.dpo
        self.streams = list(settings.streams)
        self._videos_with = {dataset: self._videos_by_stream(dataset) for dataset in sampler.datasets}
        for dataset in sampler.datasets:
            self._check_has_pairs(dataset)

    def make_examples(self, draws: list[Draw]) -> list[list[Example]]:
        return [self.pair(draw) for draw in draws]

    def pair(self, draw: Draw) -> list[Example]:
        """One example with two answers, or two with one each. A question that has no pair counts for nothing."""
        dataset = draw.dataset
        question, answer = dataset.question(draw.number, draw.rng)
        assert answer is not None
        prompt = self.prompt(question, draw)
        right = self.model.layout.answer_ids(right_reply(question, answer))
        rejected = _rejected(dataset, draw.number)
        if rejected:
            worse = self.model.layout.answer_ids(right_reply(question, rejected))
            return [self._example(prompt, [right, worse], [BETTER, WORSE])]

        swapped = self._with_other_stream(prompt, draw)
        if swapped is None:
            return [self._example(prompt, [right], [NEITHER])]
        return [self._example(prompt, [right], [BETTER]), self._example(swapped, [right], [WORSE])]

    def counts(self, batches: list[Batch]) -> Counts:
        better_tokens = sum(int((_signs(batch) == BETTER).sum()) for batch in batches)
        pairs = sum(int(batch.targets["opens"].sum()) for batch in batches)
        return super().counts(batches) | {"pairs": pairs, "better_tokens": better_tokens}

    def losses(self, batch: Batch, totals: Counts) -> Losses:
        outputs = self.policy_outputs(batch)
        log_probs = self.log_probs(outputs)
        signs = _signs(batch)
        by_example = outputs.per_example(signs * (log_probs - batch.targets["reference"]))
        # Each example adds to the pair that was opened last, which is kept at the place of its first example.
        opens = batch.targets["opens"]
        first_of_pair = (torch.arange(len(batch), device=opens.device) * opens).cummax(0).values
        margins = self.dpo.beta * torch.zeros_like(by_example).index_add(0, first_of_pair, by_example)

        def mean(values: torch.Tensor) -> torch.Tensor:
            return (values * opens).sum().to(margins.dtype) / max(1, totals["pairs"])

        cross_entropy = -(log_probs * (signs == BETTER)).sum() / max(1, totals["better_tokens"])
        losses = {"dpo_loss": mean(-F.logsigmoid(margins))}
        if self.dpo.supervised_weight:
            losses["supervised_loss"] = self.dpo.supervised_weight * cross_entropy
        losses |= {"dpo/margin": mean(margins), "dpo/accuracy": mean(margins > 0), "dpo/cross_entropy": cross_entropy}
        return losses | self.other_losses(outputs, totals)

    def largest(self, dataset: DialogDataset, index: int) -> list[Example]:
        return self.pair(Draw(dataset, index, np.random.default_rng(0)))

    def _example(self, prompt: Example, answers: list[list[int]], sides: list[int]) -> Example:
        signs = np.pad(sides, (0, 2 - len(sides)))  # one shape for every example
        targets = {"signs": signs, "opens": np.array(BETTER in sides)}
        return replace(self.model.layout.with_answers(prompt, answers), targets={**prompt.targets, **targets})

    def _with_other_stream(self, prompt: Example, draw: Draw) -> Example | None:
        """The prompt with one stream's rows from another video, and all else the same."""
        videos_with = self._videos_with[draw.dataset]
        present = [stream for stream in videos_with if len(prompt.streams[stream])]
        if not present:
            return None
        stream = present[draw.rng.integers(len(present))]
        videos = list(videos_with[stream])
        first, second = draw.rng.choice(len(videos), 2, replace=False)
        other = videos[second if videos[first] == draw.dataset.video_of(draw.number) else first]
        streams = list(prompt.streams)
        streams[stream] = resample(draw.dataset.store.rows(videos_with[stream][other])[stream], len(streams[stream]))
        no_spans = {name: np.zeros_like(target) for name, target in prompt.targets.items()}  # they no longer hold
        return replace(prompt, streams=streams, targets=no_spans)

    def _videos_by_stream(self, dataset: DialogDataset) -> dict[int, dict[str, str]]:
        """For each stream that may be swapped, a clip of each training video that has it, if there are two or more."""
        clips = {clip_of(dialog): dialog.video for dialog in dataset.dialogs()}
        found = {}
        for name in self.dpo.swap or self.streams:
            stream = self.streams.index(name)
            videos = {video: clip for clip, video in clips.items() if dataset.store.extents[clip][stream].kept_rows}
            if len(videos) > 1:
                found[stream] = videos
        return found

    def _check_has_pairs(self, dataset: DialogDataset) -> None:
        dataset.require("rejected")
        rejected = sum(bool(_rejected(dataset, index)) for index in range(len(dataset)))
        swapped = [self.streams[stream] for stream in self._videos_with[dataset]]
        if not rejected and not swapped:
            raise UserError(
                f"{dataset.source} gives no pairs to prefer one of: it has no dataset.columns.rejected, "
                "and no stream of dpo.swap that two of its videos have."
            )
        if rejected < len(dataset):
            fate = f"are paired with another video's {' or '.join(swapped)}" if swapped else "teach nothing"
            log.info("%s: %d answers have no rejected one, and %s.", dataset.source, len(dataset) - rejected, fate)


def _rejected(dataset: DialogDataset, index: int) -> str:
    """An example's rejected answer, if it has one. Among options it may be given by its text or its letter."""
    dialog = dataset.dialog(index)
    given = dialog.last.rejected
    if not given:
        return ""
    options = dialog.last.options
    rejected = parse_replies([given], options).text if options else given
    place = f"{dataset.source}, video {dialog.video}: the rejected answer {given!r} to {dialog.last.question!r}"
    if not rejected:
        raise UserError(f"{place} is neither the text nor the letter of an option.")
    if rejected == dialog.last.answer:
        raise UserError(f"{place} is the right one.")
    return rejected


def _signs(batch: Batch) -> torch.Tensor:
    """The side of each label's answer, [T]."""
    return batch.targets["signs"][batch.label_examples, branch_of_labels(batch)]
