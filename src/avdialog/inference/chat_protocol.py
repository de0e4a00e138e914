"""A server that speaks OpenAI's chat protocol: what is sent to it, and what its reply means."""

import base64
import io
import ipaddress
import json
import os
import re
import threading
import wave
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import numpy as np

from avdialog.config.settings import ServerSettings
from avdialog.dialog.question import Answer, Listener
from avdialog.errors import UserError, import_extra
from avdialog.inference.chat_dialects import LIMITS, Dialect, Json, advice_for
from avdialog.scoring.replies import final_answer
from avdialog.scoring.unwrapping import reached_its_answer

if TYPE_CHECKING:
    from PIL.Image import Image

SAMPLE_RATE = 16000  # what the models that hear are trained on
JPEG_QUALITY = 95
# The tokens that a reply may take. One that is cut off is asked for again with more, as some models reason first.
FIRST_ROOM = 512
MORE_ROOM = 4096
MOST_ROOM = 32768  # only for a reply that is all reasoning so far, as any other is by now going round in circles
MOST_FAILURES_IN_A_ROW = 30  # then the server itself is at fault
OUT_OF_ROOM = "output limit was reached"  # OpenAI's error for a reply that was cut off while reasoning

T = TypeVar("T")


class ChatClient:
    """One model on one server. Its requests may run side by side, in threads."""

    def __init__(
        self, url: str, model: str, settings: ServerSettings, thinking: bool = False, schema: Json | None = None
    ) -> None:
        if not url.startswith(("http://", "https://")) or not urlsplit(url).hostname:
            raise UserError("The URL must begin with http:// or https://, as http://localhost:8000/v1 does.")
        self._openai = import_extra("openai", "served", "A served model")
        self._key_variable, self._key = key_for(url, settings.key_variable)
        self._client = self._openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",  # the library wants one, though most local servers do not
            timeout=settings.timeout,
            max_retries=settings.retries,
        )
        self._withheld = {} if may_get_openai_key(url) else dict.fromkeys(openai_headers(), self._openai.omit)
        if self._withheld:  # the library would prefer one from the environment
            self._withheld["Authorization"] = f"Bearer {self._client.api_key}"
        self.model = model
        self.settings = settings
        self._dialect = Dialect(settings.request, thinking, schema)
        self._stopping = threading.Event()
        # The library retries, but offers no way to end its wait before a retry.
        self._client._sleep_for_retry = partial(self._until_stopping, self._client._sleep_for_retry)

    def _until_stopping(self, sleep: Callable[..., None], **arguments: Any) -> None:
        sleeper = threading.Thread(target=sleep, kwargs=arguments, daemon=True)
        sleeper.start()
        while sleeper.is_alive() and not self._stopping.is_set():
            sleeper.join(0.05)
        if self._stopping.is_set():
            raise self._openai.OpenAIError("it was stopped before a retry")

    def ask(self, messages: Sequence[Json], max_tokens: int | None = None) -> Answer:
        """The model's reply, with all the room that it needs unless the user has set a limit.

        If none can be had, the answer's `failure` says why.
        """
        limits = [*map(self.settings.request.get, LIMITS), max_tokens]
        limit = next(filter(None, limits), None)
        answer = self._ask_once(messages, limit or FIRST_ROOM)
        if limit:
            return answer
        if answer.truncated:
            answer = self._ask_again(messages, answer, MORE_ROOM)
        if self.is_cut_before_answer(answer):
            answer = self._ask_again(messages, answer, MOST_ROOM)
        return answer

    def is_cut_before_answer(self, reply: Answer) -> bool:
        """Whether the reply was cut off while the model was still reasoning."""
        # A template may open the reasoning in the prompt, and then nothing marks it until it ends.
        may_be_reasoning = self._dialect.thinking and not reached_its_answer(reply.text)
        return reply.truncated and (may_be_reasoning or not final_answer(reply.text))

    def _ask_again(self, messages: Sequence[Json], cut: Answer, max_tokens: int) -> Answer:
        longer = self._ask_once(messages, max_tokens)
        if longer.rejected:  # the model's context has less room than that, so it gets all that there is
            longer = self._ask_once(messages, None)
        if longer.rejected:
            return cut
        return replace(longer, tokens=dict(Counter(cut.tokens) + Counter(longer.tokens)) or None)

    def _ask_once(self, messages: Sequence[Json], max_tokens: int | None) -> Answer:
        """One reply. A request that is rejected for its form is put in another, which is kept if it is taken."""
        dialect = self._dialect
        while True:
            answer = self._post(dialect.body(messages, max_tokens))
            if not answer.failure:
                self._dialect = replace(dialect, has_worked=True)
                return answer
            other = dialect.after(answer.failure) if answer.rejected else None
            if other is None:
                return replace(answer, failure=answer.failure + advice_for(answer.failure))
            dialect = other

    def _post(self, body: Json) -> Answer:
        if self._stopping.is_set():
            return self._failed("it was stopped")
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self.model, messages=[], extra_body=body, extra_headers=self._withheld
            )
        except self._openai.APITimeoutError:
            return self._failed(f"no reply came within pretrained.timeout = {self.settings.timeout:g} seconds")
        except self._openai.APIConnectionError as error:
            return self._failed(f"the server cannot be reached ({error.__cause__})")
        except self._openai.APIStatusError as error:
            if OUT_OF_ROOM in str(error.body):
                return Answer("", truncated=True)
            cause = f"error {error.status_code}, {error.body}"
            if error.status_code in (401, 403) and not self._key:
                cause = f"no key was sent; name its variable with pretrained.key_variable ({cause})"
            failed = self._failed(cause)
            return replace(failed, rejected=error.status_code in (400, 413, 422))
        except (self._openai.OpenAIError, UnicodeError) as error:
            return self._failed(str(error))
        try:
            return _as_answer(response.text)
        except (ValueError, LookupError, TypeError, AttributeError):
            return self._failed(f"the reply is no chat completion: {response.text}")

    def ask_all(self, questions: Iterable[T], ask: Callable[[T], Answer], listener: Listener | None) -> list[Answer]:
        """Call `ask` side by side. The questions are made only as they are needed, as all may not fit in memory."""
        requests = _Requests(listener)
        self._stopping.clear()
        with ThreadPoolExecutor(self.settings.requests) as threads:
            try:
                for index, question in enumerate(questions):
                    requests.wait_until_fewer_than(self.settings.requests)
                    requests.check_server()
                    requests.running[threads.submit(ask, question)] = index
                requests.wait_until_fewer_than(1)
            except BaseException:  # Ctrl-C too
                self._stopping.set()
                requests.wait_until_fewer_than(1)  # those that have been sent are paid for
                raise
        return [requests.answers[index] for index in range(len(requests.answers))]

    def _failed(self, cause: str) -> Answer:
        if self._key:  # a server may quote it
            cause = cause.replace(self._key, f"${self._key_variable}")
        return Answer("", failure=" ".join(cause.split())[:400].rstrip("."))


class _Requests:
    """The requests that are running, by their questions' indices, and the answers of those that have ended."""

    def __init__(self, listener: Listener | None) -> None:
        self.listener = listener
        self.running: dict[Future[Answer], int] = {}
        self.answers: dict[int, Answer] = {}
        self.failures_in_a_row: list[str] = []

    def wait_until_fewer_than(self, count: int) -> None:
        self._keep([request for request in self.running if request.done()])
        while len(self.running) >= count:
            ended, _ = wait(self.running, return_when=FIRST_COMPLETED)
            self._keep(list(ended))

    def check_server(self) -> None:
        if len(self.failures_in_a_row) >= MOST_FAILURES_IN_A_ROW:
            raise UserError(
                f"{len(self.failures_in_a_row)} requests in a row failed: {self.failures_in_a_row[-1]}. "
                "The answers so far are kept, and the same command goes on from them."
            )

    def _keep(self, ended: list[Future[Answer]]) -> None:
        for request in ended:
            index = self.running.pop(request)
            answer = request.result()
            self.answers[index] = answer
            if answer.failure and not answer.rejected:
                self.failures_in_a_row.append(answer.failure)
            else:
                self.failures_in_a_row = []
            if self.listener:
                self.listener({index: answer})


def _as_answer(body: str) -> Answer:
    """What a response says, be it one completion or a stream of pieces."""
    events = re.findall(r"^data: ?(\{.*)", body, re.MULTILINE)
    pieces = [json.loads(piece) for piece in events or [body]]
    text = refusal = finish = ""
    usage: Json = {}
    for piece in pieces:
        if piece.get("error"):
            raise ValueError("it has an error")
        usage = piece.get("usage") or usage
        for choice in piece["choices"][:1]:
            message = choice.get("message") or choice.get("delta") or {}  # a filtered reply may have neither
            text += _plain(message.get("content"))
            refusal += message.get("refusal") or ""
            finish = (choice.get("finish_reason") or finish).lower()
    if finish in ("error", "abort") or (events and not finish):
        raise ValueError("it broke off")
    if not events and not pieces[0]["choices"]:
        return Answer("", failure="the reply has no choices, as when a filter blocks the request", rejected=True)
    tokens = None
    if usage.get("prompt_tokens"):
        tokens = {"prompt": int(usage["prompt_tokens"]), "reply": int(usage.get("completion_tokens") or 0)}
    # Half an emoji could not be written to a file. Two halves in two pieces are one again.
    text = (text or refusal).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return Answer(
        text.strip(),
        truncated=finish in ("length", "model_length", "max_tokens"),
        refused=bool(refusal) or finish.startswith("content_filter"),
        tokens=tokens,
    )


def _plain(content: str | list[Json] | None) -> str:
    if isinstance(content, list):  # some servers reply in typed parts
        return "".join(part["text"] for part in content if part.get("type", "text") == "text")
    return content or ""


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def scaled_down(picture: "Image", longest_side: int) -> "Image":
    smaller = picture.convert("RGB")  # a copy
    smaller.thumbnail((longest_side, longest_side))
    return smaller


def picture_part(picture: "Image") -> Json:
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=JPEG_QUALITY)
    return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{_base64(jpeg)}"}}


def sound_part(samples: np.ndarray) -> Json:
    """Mono samples at `SAMPLE_RATE`, as a 16-bit WAV file."""
    wav = io.BytesIO()
    with wave.open(wav, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(SAMPLE_RATE)
        file.writeframes((samples.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    return {"type": "input_audio", "input_audio": {"data": _base64(wav), "format": "wav"}}


def _base64(file: io.BytesIO) -> str:
    return base64.b64encode(file.getvalue()).decode()


# Which key a server is sent. What the environment holds for OpenAI goes to no other.

OPENAI_KEY = "OPENAI_API_KEY"


def key_for(url: str, variable: str | None) -> tuple[str, str]:
    """The environment variable that holds the server's key, and that key, which may be empty."""
    if variable:
        if not os.environ.get(variable, "").strip():  # the name is not quoted, as a user may have put the key there
            raise UserError("pretrained.key_variable must name an environment variable that is set.")
        return variable, os.environ[variable].strip()
    return OPENAI_KEY, os.environ.get(OPENAI_KEY, "").strip() if may_get_openai_key(url) else ""


def may_get_openai_key(url: str) -> bool:
    """Whether the server is OpenAI's, the one that `OPENAI_BASE_URL` names, or on this machine."""
    scheme, host, port = _server(url)
    is_openai = scheme == "https" and (host == "api.openai.com" or host.endswith(".api.openai.com"))
    is_named = (scheme, host, port) == _server(os.environ.get("OPENAI_BASE_URL", ""))
    return is_openai or is_named or _is_this_machine(host)


def openai_headers() -> list[str]:
    """The headers that OpenAI's library fills from the environment."""
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    return ["OpenAI-Organization", "OpenAI-Project", *(name for name in custom if name.lower() != "authorization")]


def _server(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url.strip())
        return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError as error:
        raise UserError(f"A server's URL cannot be read: {error}.") from error


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address
