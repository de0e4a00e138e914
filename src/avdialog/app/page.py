"""The chat page: upload a video in the browser, and ask about it."""

import base64
import io
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from avdialog.dialog.time import read_time
from avdialog.dialog.turns import Turn
from avdialog.errors import LoggedWarnings, UserError, import_extra
from avdialog.extract.decode import VideoFile
from avdialog.files.videos import is_picture
from avdialog.inference.conversation import Assistant, Conversation
from avdialog.scoring.spans import Span

# The server's side, which opens uploaded videos, and answers questions about them.

KEPT_VIDEOS = 8  # so many stay encoded, so that the next question about one is quick

Message = dict[str, Any]


class ChatServer:
    """Replies to the page's messages. Each tab keeps its own history, and sends it with every question."""

    def __init__(self, assistant: Assistant, uploads: Path, max_upload_bytes: int) -> None:
        self.assistant = assistant
        self.uploads = uploads
        self.max_upload_bytes = max_upload_bytes
        self.open_conversation = lru_cache(KEPT_VIDEOS)(assistant.open)
        self.model_in_use = threading.Lock()
        # For each message, by the id that its tab gave it: what is being done, and its answer so far.
        self.stages: dict[str, str] = {}
        self.texts: dict[str, str] = {}
        self.file_warnings = LoggedWarnings(VideoFile.__module__)  # each begins with its file's path

    def settings(self) -> Message:
        """What the page shows of the server. A restart can change it."""
        return {
            "model": self.assistant.name,
            "reads_caption": self.assistant.reads_caption,
            "megabytes": self.max_upload_bytes / 1e6,
        }

    def status(self, message: Message) -> Message:
        """The settings, and how far the message with this id has come. It never waits for the model."""
        return self.settings() | {"stage": self.stages.get(message["id"]), "text": self.texts.get(message["id"])}

    def reply(self, message: Message) -> Message:
        """The answer to a tab's question, or with no question its video's first frame. Both come with warnings."""
        video = Path(message["video"]).resolve()
        if not (video.is_relative_to(self.uploads) and video.is_file()):
            return {"absent": True, "problem": "The server does not have the video."}
        try:
            if "question" in message:
                return self._ask(video, message)
            return self._show(video, message)
        except UserError as error:
            return {"problem": _without_folder(str(error), video)}
        except Exception as error:  # the tab shows it, and the conversation goes on
            traceback.print_exc()
            return {"problem": f"{type(error).__name__}: {error}"}

    def _show(self, video: Path, message: Message) -> Message:
        picture = _picture_of(video, (0, 0))  # first, so that a broken file is refused with no wait for the model
        with self._use_model(video, message) as conversation:
            return {
                "picture": picture,
                "still": is_picture(video.name),
                "warnings": self._warnings(video, conversation),
            }

    def _ask(self, video: Path, message: Message) -> Message:
        time = read_time(message.get("time"), "The question's time")
        history = _read_history(message.get("history"))
        message_id = message.get("id", "")

        def show(text: str) -> None:
            self.texts[message_id] = text

        with self._use_model(video, message) as conversation:
            self.stages[message_id] = "answering"
            conversation.history = history
            answer = conversation.ask(message["question"], show, time=time)
            return {
                "text": answer.text,
                "span": answer.span,
                "truncated": answer.truncated,
                "picture": _picture_of(video, answer.span) if answer.span else None,
                "warnings": self._warnings(video, conversation),
                "model": self.assistant.name,
            }

    @contextmanager
    def _use_model(self, video: Path, message: Message) -> Iterator[Conversation]:
        """Wait until no other message uses the model, and give the conversation about the video."""
        message_id = message.get("id", "")
        self.stages[message_id] = "waiting"
        try:
            with self.model_in_use:
                self.stages[message_id] = "reading"
                yield self.open_conversation(video, caption=message.get("caption", "").strip())
        finally:
            self.stages.pop(message_id, None)
            self.texts.pop(message_id, None)

    def _warnings(self, video: Path, conversation: Conversation) -> list[str]:
        about_file = [text for text in self.file_warnings.messages if text.startswith(f"{video}:")]
        different = dict.fromkeys([*about_file, *conversation.warnings])
        return [_without_folder(text, video) for text in different]


def _read_history(rounds: object) -> list[Turn]:
    """A tab's earlier rounds. Each is a question, its answer and its time, which is null for the whole video."""
    if not isinstance(rounds, list):
        raise UserError("The history must be a list. Reload the page.")
    turns = []
    for number, earlier in enumerate(rounds, 1):
        place = f"Round {number} of the history"
        match earlier:
            case [str(question), str(answer), time]:
                turns.append(Turn(question, answer, time=read_time(time, place)))
            case _:
                raise UserError(f"{place} must be a question, an answer and a time. Reload the page.")
    return turns


def _picture_of(video: Path, span: Span) -> str | None:
    """The frame in the middle of a span, as a data URL. None for a file of sound alone."""
    file = VideoFile(video, or_sound=True)
    if not file.has_pictures:
        return None
    start, end = span
    (picture,) = file.pictures([(start + end) / 2], skip_to=start)
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def _without_folder(text: str, video: Path) -> str:
    """A message that names the video as its visitor does, and not by the folder that it was uploaded to."""
    return text.replace(f"{video.parent}{os.sep}", "")


# The page itself.

HOST = "127.0.0.1"
KEEP_UPLOADS_SECONDS = 6 * 3600
CLEAN_UPLOADS_EVERY_SECONDS = 600


def make_page(gr: Any, assistant: Assistant, uploads: Path, max_upload_bytes: int) -> Any:
    """The page. It uses none of Gradio's events, as they reload the tab when the connection is lost."""
    server = ChatServer(assistant, uploads, max_upload_bytes)

    # Gradio sets an attribute on each of these, which a method does not allow.
    def reply(message: Message) -> Message:
        return server.reply(message)

    def status(message: Message) -> Message:
        return server.status(message)

    folder = Path(__file__).parent
    scripts = [(folder / name).read_text("utf-8") for name in ("requests.js", "position.js", "page.js")]
    clean_uploads = (CLEAN_UPLOADS_EVERY_SECONDS, KEEP_UPLOADS_SECONDS)
    with gr.Blocks(title="avdialog", analytics_enabled=False, delete_cache=clean_uploads) as page:
        gr.HTML(
            html_template=(folder / "page.html").read_text("utf-8"),
            js_on_load="\n".join(scripts),
            server_functions=[reply, status],
            apply_default_css=False,
            **server.settings(),
        )
    return page


def serve(load: Callable[[], Assistant], port: int, max_upload_bytes: int) -> None:
    """Serve the assistant that `load` gives, until Ctrl-C.

    Uploads go to a folder that only this user can read, which is then removed.
    """
    with tempfile.TemporaryDirectory(prefix="avdialog-") as uploads:
        os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=uploads)
        gr = import_extra("gradio", "app", "The page")
        page = make_page(gr, load(), Path(uploads).resolve(), max_upload_bytes)
        try:
            _, address, _ = page.launch(
                server_name=HOST,
                server_port=port,
                share=False,
                ssr_mode=False,
                max_file_size=max_upload_bytes,
                theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
                footer_links=[],
                enable_monitoring=False,
                quiet=True,
                prevent_thread_lock=True,
            )
        except OSError as error:
            raise UserError(f"Cannot listen on {HOST}:{port}; it may be in use. Give another --port.") from error
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the uploads are removed then too
        print(f"Open {address} in a browser. Ctrl-C stops the server.", flush=True)
        page.block_thread()
