"""A function of the user's as an answerer, which may call any other repository's model."""

import inspect
import logging
import reprlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from avdialog.config.load import load_settings
from avdialog.config.plugins import code_fingerprint, plugin, with_options
from avdialog.config.settings import Settings
from avdialog.config.value_id import MAIN, keep_id, value_id
from avdialog.data.extracted import TRANSCRIPT
from avdialog.dialog import users_question
from avdialog.dialog.question import Answer, Listener, Question
from avdialog.errors import UserError, some_of
from avdialog.files.formats import fingerprint
from avdialog.inference.answerers.answerer import Answerer, ModelChoice, baseline_identity
from avdialog.inference.loaders import FileLoader, QuestionSet

log = logging.getLogger(__name__)

AT_ONCE = 8  # questions for a function that takes lists, unless decode.batch_size gives a number


class FunctionAnswerer(Answerer):
    """It calls the function with each `avdialog.Question`, or if that is marked `all_at_once`, with lists of them."""

    loader: FileLoader

    def __init__(self, choice: ModelChoice) -> None:
        self.settings = _without_a_runs_model(choice.settings)
        self.loader = FileLoader(self.settings, choice.videos, can_hear=True)
        found: Any = choice.function
        name = found if isinstance(found, str) else _name_of(found)
        if isinstance(found, str):
            found = plugin("--answerer", name)

        # A class is made now, and not on loading, as the weights that it holds are part of its identity.
        if inspect.isclass(found):
            self.function = _call(name, "on being made", with_options("answerer", found, choice.options, 0))
        else:
            self.function = with_options("answerer", found, choice.options, 1)
        _check_takes_a_question(self.function, name)
        self.takes_lists = _is_all_at_once(self.function)

        self._with_options = self.function, dict(choice.options)  # a class need not keep its own
        self._id = value_id(self._with_options)
        weights = fingerprint([self._id, _code_of_its_file(found)], 16)
        self.identity = baseline_identity(replace(choice, name=name, settings=self.settings), weights)
        unused = [setting for setting in self.identity.asked_with if setting.startswith("decode.")]
        if unused:
            log.warning("%s decodes by itself, so these settings change nothing: %s.", name, some_of(unused))
        self.identity.asked_with |= {option: _as_shown(value) for option, value in choice.options.items()}

    @classmethod
    def accepts(cls, choice: ModelChoice) -> bool:
        return choice.function is not None

    def load(self) -> None:
        """The function loads what it needs."""

    def finish(self) -> None:
        keep_id(self._with_options, self._id)

    def caveats(self, asked: QuestionSet) -> list[str]:
        return ["no-video-files"] if self.loader.videos is None else []

    @property
    def dialogs_at_once(self) -> int:
        if not self.takes_lists:
            return 1
        size = self.settings.decode.batch_size
        return size if isinstance(size, int) else AT_ONCE

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        size = self.dialogs_at_once
        answers: list[Answer] = []
        for start in range(0, len(questions), size):
            batch = [users_question.Question(each, self.settings) for each in questions[start : start + size]]
            for question, reply in zip(batch, self._replies(batch), strict=True):
                if not isinstance(reply, str):
                    raise self._wrong_return(f"must give text, and gave {reprlib.repr(reply)} for {question}")
                answers.append(Answer(str(reply).strip()))
                if listener:
                    listener({len(answers) - 1: answers[-1]})
        return answers

    def _replies(self, batch: list[users_question.Question]) -> Sequence[Any]:
        if not self.takes_lists:
            return [_call(self.name, f"on {question}", self.function, question) for question in batch]
        replies = _call(self.name, f"on the list that begins with {batch[0]}", self.function, list(batch))
        if not isinstance(replies, list | tuple) or len(replies) != len(batch):
            raise self._wrong_return(f"must give a list of {len(batch)} texts, and gave {reprlib.repr(replies)}")
        return replies

    def _wrong_return(self, problem: str) -> UserError:
        code = getattr(_definition(self.function), "__code__", None)
        place = f"\n  in {code.co_filename}, line {code.co_firstlineno}" if code else ""
        return UserError(f"{self.name} {problem}.{place}")


def _call(name: str, when: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the user's code. Its error stays the cause of ours, whose place a command then shows."""
    try:
        return function(*arguments)
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{name} failed {when}. {cause}") from error


def _check_takes_a_question(function: Any, name: str) -> None:
    try:
        inspect.signature(function).bind("a question")
    except TypeError:
        raise UserError(f"{name} must take one question: as a function, or as a class in its __call__.") from None


def _without_options(function: Any) -> Any:
    return function.func if isinstance(function, partial) else function


def _definition(function: Any) -> Any:
    """The function or method that a call runs."""
    function = inspect.unwrap(_without_options(function))
    if inspect.isroutine(function):
        return function
    return inspect.unwrap(getattr(function, "forward", function.__call__))  # a torch module's, or any object's


def _is_all_at_once(function: Any) -> bool:
    return any(getattr(each, "all_at_once", False) for each in (_without_options(function), _definition(function)))


def _named(function: Any) -> Any:
    """The function itself, or an object's class."""
    function = _without_options(function)
    return function if hasattr(function, "__qualname__") else type(function)


def _code_of_its_file(function: Any) -> str | None:
    """A script's has no part in the identity, as it also holds the call that evaluates."""
    module = _named(function).__module__
    return code_fingerprint(f"{module}:") if module in sys.modules and module != MAIN else None


def _without_a_runs_model(settings: Settings) -> Settings:
    """A run's settings may be given for their dataset. Their backbone and streams must not describe the function."""
    plain = load_settings("pretrained")
    transcript = {name: each for name, each in settings.extract.items() if name == TRANSCRIPT}
    model = {"backbone": plain.backbone, "mixer": plain.mixer, "streams": plain.streams, "modules": plain.modules}
    return settings.model_copy(update=model | {"extract": transcript})


def _name_of(function: Any) -> str:
    """Its dotted path, or in a script or notebook its name alone."""
    named = _named(function)
    name = named.__qualname__.rpartition("<locals>.")[2].strip("<>")  # as in <lambda>
    return name if named.__module__ in (MAIN, None) else f"{named.__module__}.{name}"


def _as_shown(value: Any) -> Any:
    """An option as a table's row names it."""
    if value is None or isinstance(value, str | int | float):
        return value
    return str(value) if isinstance(value, list | tuple | dict | PathLike) else type(value).__name__
