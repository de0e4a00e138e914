"""Servers differ in the requests that they take. Each is asked for all that we want, until its errors say otherwise."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

Json = dict[str, Any]

LIMITS = ("max_completion_tokens", "max_tokens")  # Ollama reads only the second, and OpenAI may refuse it
THINKING_SWITCHES = ("reasoning_effort", "enable_thinking", "chat_template_kwargs")  # each server has its own

# The fields that a request can do without, in the order in which they are given up if an error names none.
OPTIONAL = (*THINKING_SWITCHES, "max_tokens", "response_format")
# What can change in a request, and the words of an error that ask for it.
CUES = {
    **{field: field for field in (*THINKING_SWITCHES, *LIMITS, "stream_options")},
    "response_format": r"response.format|json.schema|structured output",
    "stream": r"\bstream(ing)?\b",
    "sound_as_url": r" url\b|base64",
}

# The words of an error, and the setting that helps. These change the answers, so the user decides.
ADVICE = {
    r"temperature": "To let the model sample as it must, set pretrained.request.temperature=null",
    r"context (length|size|window)|too (long|large)|at most \d+ image": (
        "Start the server with more room, or send less, as with a lower pretrained.frames"
    ),
    r"cannot be reached|error 40[45]|no chat completion": (
        "Check the model's name, and the URL, which usually ends in /v1"
    ),
    r"requires .* audio": "It can be asked only about videos that have sound, with pretrained.sound=audio",
    r"error 429": "To ask more slowly, lower pretrained.requests",
}


@dataclass(frozen=True)
class Dialect:
    """The form in which one server is asked."""

    users_fields: Json  # these are always sent; None leaves one of ours out
    thinking: bool
    schema: Json | None  # that the reply should follow
    changes: frozenset[str] = frozenset()  # keys of `CUES`: a field is left out, and the other two are turned on
    has_worked: bool = False

    def body(self, messages: Sequence[Json], max_tokens: int | None) -> Json:
        """A request's fields, but for the model's name."""
        fields: Json = {"temperature": 0, **dict.fromkeys(LIMITS, max_tokens)}
        if not any(map(self._is_set_by_user, THINKING_SWITCHES)):
            fields["reasoning_effort"] = None if self.thinking else "none"
            fields["enable_thinking"] = self.thinking
            fields["chat_template_kwargs"] = {"enable_thinking": self.thinking}
        if self.schema:
            schema = {"name": "reply", "strict": True, "schema": self.schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        is_streamed = "stream" in self.changes or self.users_fields.get("stream")
        if is_streamed:
            fields["stream_options"] = {"include_usage": True}
        fields = {name: value for name, value in fields.items() if name not in self.changes}
        if is_streamed:
            fields["stream"] = True
        if "sound_as_url" in self.changes:
            messages = list(map(_with_sound_as_url, messages))
        fields |= self.users_fields
        return {"messages": messages} | {name: value for name, value in fields.items() if value is not None}

    def _is_set_by_user(self, field: str) -> bool:
        return self.users_fields.get(field) is not None

    def after(self, error: str) -> "Dialect | None":
        """The form to try after a request was rejected with this error, or None if no other can help."""
        possible = CUES.keys() - self.changes
        if not self.changes.isdisjoint(LIMITS):  # one limit stays
            possible -= set(LIMITS)
        places = {change: re.search(CUES[change], error, re.IGNORECASE) for change in possible}
        starts = {change: place.start() for change, place in places.items() if place}
        candidates = sorted(starts, key=starts.__getitem__)  # an error names the fault first, and then a remedy
        if not self.has_worked and not advice_for(error):
            candidates += [field for field in OPTIONAL if field in possible]
        return replace(self, changes=self.changes | {candidates[0]}) if candidates else None


def _with_sound_as_url(message: Json) -> Json:
    """As DashScope wants it."""
    if isinstance(message["content"], str):
        return message
    parts = []
    for part in message["content"]:
        if part["type"] == "input_audio":
            sound = part["input_audio"]
            part = part | {"input_audio": sound | {"data": f"data:;base64,{sound['data']}"}}
        parts.append(part)
    return message | {"content": parts}


def advice_for(error: str) -> str:
    """A sentence to put after the server's own words, or nothing."""
    for words, advice in ADVICE.items():
        if re.search(words, error, re.IGNORECASE):
            return f". {advice}"
    return ""
