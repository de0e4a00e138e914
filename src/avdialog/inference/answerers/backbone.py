"""One of our video-language backbones, before any training, as an answerer."""

from collections.abc import Sequence
from typing import Any

from avdialog.config.hocon import Layer
from avdialog.config.load import resolve
from avdialog.config.settings import Settings
from avdialog.dialog.question import Answer, Listener, Question, TextListener
from avdialog.inference.answerers.answerer import ModelChoice, answers_to_decode_with, pretrained_identity
from avdialog.inference.answerers.baseline import BaselineAnswerer
from avdialog.inference.decoding import end_turns_at
from avdialog.inference.generator import Generator
from avdialog.inference.loaders import FileLoader
from avdialog.models.backbones.video import TowerModel
from avdialog.models.build import ModelSpec, families
from avdialog.runtime.devices import best_device


class BackboneAnswerer(BaselineAnswerer):
    """It answers through our own model and decoder, so that a fine-tuned run differs from it by its training alone."""

    def __init__(self, choice: ModelChoice) -> None:
        self.settings = choice.settings
        self.identity = pretrained_identity(choice)
        self.as_backbone = _as_backbone(choice)
        self.loader = FileLoader(self.as_backbone, choice.videos, has_likelihood=True)

    @classmethod
    def accepts(cls, choice: ModelChoice) -> bool:
        family = families().get(choice.config.model_type)
        return family is not None and issubclass(family, TowerModel)

    def load(self) -> None:
        self.loader.load()
        spec = ModelSpec(self.as_backbone, auto_dtype=self.settings.decode.precision, is_baseline=True)
        model = spec.build().to(best_device(self.settings.cpu))
        answers = answers_to_decode_with(self.settings, self.defaults.dataset)
        generation_config = model.backbone.generation_config
        end_turns_at(generation_config, spec.vocabulary.tokenizer)
        self.generator = Generator(model, self.as_backbone, answers, generation_config, asks_again=True)

    @property
    def dialogs_at_once(self) -> int:
        return min(super().dialogs_at_once, self.generator.dialogs_at_once)

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        """A batch at a time, in the split's order, as all videos' tokens would not fit in memory."""
        size = self.settings.decode.fixed_batch_size
        answers: list[Answer] = []
        for start in range(0, len(questions), size):
            made = self.generator.answer(questions[start : start + size])
            answers += made
            if listener:
                listener(dict(enumerate(made, start)))
        return answers

    def answer_aloud(self, question: Question, on_text: TextListener) -> Answer:
        (answer,) = self.generator.answer([question], on_text=on_text)
        return answer


def _as_backbone(choice: ModelChoice) -> Settings:
    """The settings of a run that has the model as its backbone, with no mixer and its own tokens as the one stream."""
    settings = choice.settings
    family: Any = families()[choice.config.model_type]
    changes: dict[str, Any] = {
        "backbone": {"name": choice.name},
        "mixer": {"kind": "none"},
        "streams": {"video": {"width": family.token_width(choice.config)}},
        "input": {"one_pass": False},
    }
    if "video" not in settings.extract:
        frames = max(1, settings.pretrained.frames)  # a blind model's tower is never run
        size = family.frame_size(choice.config)
        changes["extract"] = {
            "video": {"kind": "tower", "frames": frames, "fps": settings.pretrained.fps, "size": size}
        }
    unchanged = settings.model_dump(mode="json", exclude={"streams"})
    return resolve([Layer("the settings", unchanged), Layer(choice.name, changes)])
