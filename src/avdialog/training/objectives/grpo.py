"""Training on rewards for the model's own answers."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from avdialog.config.settings import PluginSettings, Settings
from avdialog.data.batch import Batch, Example
from avdialog.data.dataset import DialogDataset
from avdialog.data.sampler import Draw, StepSampler
from avdialog.data.stretches import clip_of
from avdialog.dialog.messages import answer_from
from avdialog.dialog.question import Answer, Question
from avdialog.errors import UserError, suggestion
from avdialog.inference.decoding import sample
from avdialog.inference.generator import Generator, check_finite
from avdialog.judges import judge
from avdialog.models.mst_mixer import Model
from avdialog.models.outputs import Losses
from avdialog.runtime.devices import gathered
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.overlap import NGramWeights, Sentence, cider, rouge_l
from avdialog.scoring.replies import parse_yes_no, truth_of
from avdialog.scoring.scored import Item, Metric
from avdialog.scoring.spans import span_statistics
from avdialog.scoring.tokenizer import tokenize
from avdialog.tasks.own_metrics import own_metric
from avdialog.tasks.pairing import item_of, question_type
from avdialog.training.objectives.policy import PolicyObjective, branch_of_labels
from avdialog.training.objectives.supervised import Counts

# The rewards that `rewards.NAME` names: one of our metrics for single answers, or a metric of the user's.

Reward = Callable[[Sequence[Item], Sequence[bool]], Sequence[float] | np.ndarray]  # is told which answers have ended

END = "</s>"  # as a last word. Without it, an overlap reward pays for sentences that break off.


def rewards_need_spans(settings: Settings) -> bool:
    return any(named.path == "IoU" for named in settings.rewards.values())


class Rewards:
    """All of a run's rewards."""

    def __init__(self, settings: Settings, datasets: list[DialogDataset]) -> None:
        if not settings.rewards:
            raise UserError("train.objective = grpo needs a reward, such as rewards.overlap=CIDEr.")
        for name in settings.reward_weights.keys() - settings.rewards.keys():
            hint = suggestion(name, settings.rewards) or " null removes a weight."
            raise UserError(f"reward_weights.{name}: there is no such reward.{hint}")
        self.datasets = datasets
        self.names = list(settings.rewards)
        self.weights = np.array([settings.reward_weights.get(name, 1.0) for name in self.names])
        self.functions = [self._reward(name, named) for name, named in settings.rewards.items()]
        self.need_spans = rewards_need_spans(settings)
        if self.need_spans:
            _check_can_place(settings, datasets)

    def __call__(self, items: Sequence[Item], ended: Sequence[bool]) -> np.ndarray:
        """Each answer's value of each reward, [answers, rewards]."""
        return np.column_stack([function(items, ended) for function in self.functions]).astype(float)

    def _reward(self, name: str, named: PluginSettings) -> Reward:
        built_in: dict[str, Callable[[], Reward]] = {
            "CIDEr": lambda: self._cider,
            "ROUGE_L": lambda: _rouge_l,
            "Exact": lambda: _exact,
            "Accuracy": lambda: _accuracy,
            "Correct": lambda: _of_metric(judge()),
            "IoU": lambda: _iou,
        }
        if named.path in built_in:
            if named.options:
                raise UserError(
                    f"rewards.{name}: {named.path} has no options, and is given {', '.join(named.options)}. "
                    f"Its weight is reward_weights.{name}."
                )
            return built_in[named.path]()
        if "." not in named.path and ":" not in named.path:
            raise UserError(f"rewards.{name} = {named.path!r}: expected {', '.join(built_in)}, or a dotted path.")
        return _of_metric(own_metric(name, named, section="rewards"))

    @cached_property
    def _ngram_weights(self) -> NGramWeights:
        """From all training references. A step's own would be too few, and would differ from step to step."""
        return NGramWeights(
            [_sentence(text) for text in dialog.last.references]
            for dataset in self.datasets
            for dialog in dataset.dialogs()
        )

    def _cider(self, items: Sequence[Item], ended: Sequence[bool]) -> list[float]:
        return [cider(*_sentences(*pair), self._ngram_weights) for pair in zip(items, ended, strict=True)]


def _check_can_place(settings: Settings, datasets: list[DialogDataset]) -> None:
    """Refuse the reward IoU where it would always be 0."""
    for dataset in datasets:
        dataset.require("spans")
    if not any(dataset.has_spans for dataset in datasets):
        raise UserError("The reward IoU needs training answers with time spans, and there are none.")
    if not (settings.train.spans or any(stream.timed for stream in settings.streams.values())):
        raise UserError("The reward IoU needs train.spans, or a timed stream to attend to.")
    for dataset in datasets:
        for dialog in dataset.dialogs():
            if dialog.last.spans:
                dataset.duration(clip_of(dialog))


def _sentence(text: str, has_ended: bool = True) -> Sentence:
    return Sentence([*tokenize(text), END] if has_ended else tokenize(text))


def _sentences(item: Item, has_ended: bool) -> tuple[Sentence, list[Sentence]]:
    return _sentence(item.answer, has_ended and bool(item.answer)), [_sentence(text) for text in item.references]


def _rouge_l(items: Sequence[Item], ended: Sequence[bool]) -> list[float]:
    return [rouge_l(*_sentences(*pair)) for pair in zip(items, ended, strict=True)]


def _exact(items: Sequence[Item], ended: Sequence[bool]) -> list[float]:
    return [any(is_exact_match(item.answer, reference) for reference in item.references) for item in items]


def _accuracy(items: Sequence[Item], ended: Sequence[bool]) -> list[float]:
    """The right option, or the right one of yes and no. Any other answer must be exact."""
    values: list[float] = []
    for item, is_exact in zip(items, _exact(items, ended), strict=True):
        truth = truth_of(item.references)
        if item.options:
            values.append(item.option is not None and item.options[item.option] == item.references[0])
        elif truth is not None:
            values.append(parse_yes_no(item.answer) == truth)
        else:
            values.append(is_exact)
    return values


def _iou(items: Sequence[Item], ended: Sequence[bool]) -> np.ndarray:
    statistics = span_statistics([item.spans for item in items], [item.reference_spans for item in items])
    return np.nan_to_num(statistics["IoU-1"].each())


def _of_metric(metric: Metric) -> Reward:
    """A metric's several numbers are summed, and an answer that it gives no value gets 0."""

    def reward(items: Sequence[Item], ended: Sequence[bool]) -> np.ndarray:
        values = [np.nan_to_num(statistic.each()) for statistic in metric.measure(items).values()]
        return sum(values, np.zeros(len(items)))

    return reward


# Group relative policy optimisation (Shao et al., 2024): training on rewards for the model's own answers.
#
# Each question gets a group of sampled answers. An answer's advantage is A = (r - mean r) / (std r + 1e-4) within its
# group. The samples serve one step, so the probability ratio ρ is 1 and is never clipped. For each token,
#
#     loss = ρ · (β · k - A),    k = exp(d) - d - 1,    d = log p_reference - log p,
#
# and the step's loss is the mean over all its tokens, as in DAPO and in TRL by default.

Group = list[list[int]]  # each sampled answer's tokens, with the end token if it has ended


class Grpo(PolicyObjective):
    """`train.objective = grpo`"""

    reads_rewards = True

    def __init__(self, model: Model, settings: Settings, sampler: StepSampler) -> None:
        super().__init__(model, settings, sampler)
        self.grpo = settings.grpo
        self.temperature = self.grpo.temperature
        self.needs_reference = self.grpo.beta > 0
        self.rewards = Rewards(settings, sampler.datasets)
        # Nothing may be banned, or the samples would not come from the distribution that is trained.
        decode = settings.decode.model_copy(update={"temperature": self.temperature, "min_length": 0})
        self.decode = model.layout.with_room(decode)

    def make_examples(self, draws: list[Draw]) -> list[list[Example]]:
        questions = [draw.dataset.question(draw.number, draw.rng)[0] for draw in draws]
        prompts = [self.prompt(question, draw) for question, draw in zip(questions, draws, strict=True)]
        with gathered(self.model), self.without_gradients():
            groups = self.sample(prompts, draws)
            answers = [self._answers(*each) for each in zip(draws, questions, groups, strict=True)]
        items = []
        for draw, question, its_answers in zip(draws, questions, answers, strict=True):
            items += [_item(draw, question, answer) for answer in its_answers]
        ended = [not answer.truncated for its_answers in answers for answer in its_answers]
        rewards = self.rewards(items, ended).reshape(len(draws), self.grpo.group_size, -1)
        return [[self.example(*each)] for each in zip(prompts, groups, rewards, strict=True)]

    def sample(self, prompts: list[Example], draws: list[Draw]) -> list[Group]:
        """Each prompt's group. Its random numbers are its draw's, so they are new at each step, and resume exactly."""
        shape = self.grpo.group_size, self.decode.most_tokens
        uniforms = torch.from_numpy(np.stack([draw.rng.random(shape) for draw in draws]))

        def of_batch(indices: list[int]) -> list[Group]:
            return self._sample_batch([prompts[i] for i in indices], [draws[i] for i in indices], uniforms[indices])

        return list(itertools.chain(*self.decode_batching.run(of_batch, range(len(prompts)))))

    def _sample_batch(self, prompts: list[Example], draws: list[Draw], uniforms: torch.Tensor) -> list[Group]:
        layout = self.model.layout
        decoder = self.model.start(layout.collate(prompts).to(self.model.device))
        failed = itertools.compress(draws, decoder.log_probs[:, 0, 0].isnan().tolist())
        check_finite(draw.dataset.video_of(draw.number) for draw in failed)
        groups = sample(decoder, uniforms, self.decode, layout.end_id, [], whole=True)
        longest = self.decode.most_tokens - 1
        return [[ids if len(ids) == longest else [*ids, layout.end_id] for ids in group] for group in groups]

    def example(self, prompt: Example, group: Group, rewards: np.ndarray) -> Example:
        """A prompt with its group, from each answer's value of each reward, [answers, rewards]."""
        total = rewards @ self.rewards.weights
        advantages = total - total.mean()
        teaches_nothing = np.ptp(total) == 0
        if teaches_nothing:  # the mean's rounding must not be blown up
            advantages[:] = 0
        elif self.grpo.scale_rewards:
            advantages /= total.std(ddof=1) + 1e-4
        logged = {
            "grpo/reward": total.mean(),
            "grpo/length": np.mean([len(ids) for ids in group]),
            "grpo/groups_without_signal": float(teaches_nothing),
        }
        for name, values in zip(self.rewards.names, rewards.T, strict=True):
            logged[f"grpo/reward/{name}"] = values.mean()
        targets = {"advantages": advantages} | {name: np.array(value) for name, value in logged.items()}
        return replace(self.model.layout.with_answers(prompt, group), targets={**prompt.targets, **targets})

    def losses(self, batch: Batch, totals: Counts) -> Losses:
        outputs = self.policy_outputs(batch)
        log_probs = self.log_probs(outputs)
        ratio = (log_probs - log_probs.detach()).exp()  # 1, with the gradient of the log-probability
        advantages = batch.targets["advantages"][batch.label_examples, branch_of_labels(batch)].to(ratio.dtype)
        losses = {"policy_loss": -(ratio * advantages).sum() / totals["tokens"]}
        if self.needs_reference:
            difference = batch.targets["reference"] - log_probs
            divergence = (ratio * (difference.exp() - difference - 1)).sum() / totals["tokens"]
            losses |= {"kl_loss": self.grpo.beta * divergence, "grpo/divergence": divergence}

        for name, values in batch.targets.items():
            if name.startswith("grpo/"):
                losses[name] = values.sum().to(ratio.dtype) / totals["examples"]
        return losses | self.other_losses(outputs, totals)

    def largest(self, dataset: DialogDataset, index: int) -> list[Example]:
        draw = Draw(dataset, index, np.random.default_rng(0))
        group = [[self.model.layout.end_id] * self.decode.most_tokens] * self.grpo.group_size
        rewards = np.zeros((len(group), len(self.rewards.names)))
        return [self.example(self.prompt(dataset.question(index)[0], draw), group, rewards)]

    def _answers(self, draw: Draw, question: Question, group: Group) -> list[Answer]:
        """The samples as an evaluation would see them: as text or a chosen option, with a span if one is rewarded."""
        layout = self.model.layout
        answers = []
        for ids in group:
            has_ended = ids[-1] == layout.end_id
            text = layout.vocabulary.decode(ids[:-1] if has_ended else ids).strip()
            answers.append(Answer(text, truncated=not has_ended))
        if self.rewards.need_spans:
            timed = draw.dataset.asking_for_span(question)
            plain = self.settings.model_copy(update={"decode": self.decode.model_copy(update={"method": "sample"})})
            generator = Generator(self.model, plain, batching=self.decode_batching)
            answers = generator.with_spans([timed] * len(answers), answers)
        asked_once = replace(question, choices="letter")
        return [answer_from(asked_once, [answer]) for answer in answers]


def _item(draw: Draw, question: Question, answer: Answer) -> Item:
    dialog = draw.dataset.dialog(draw.number)
    item = item_of(dialog, answer)
    return item._replace(
        key=item.key or str(len(dialog.turns) - 1),
        kind=item.kind or question_type(item.question),
        turn=len(dialog.turns),
        options=question.options,  # they may be shuffled
    )
