"""The page in the browser: upload a video, and ask about it."""

import base64
import io
import logging
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from avdialog.errors import UserError, import_extra
from avdialog.extract.video import VideoFile
from avdialog.inference.assistants import Assistant
from avdialog.scoring.spans import Span
from avdialog.tasks.base import Turn

HOST = "127.0.0.1"
KEEP_UPLOADS_SECONDS = 6 * 3600
KEPT_VIDEOS = 8  # so many stay encoded, so that the next question about one is quick


def picture_of(video: Path, span: Span) -> str:
    """The frame in the middle of a span, as a data URL."""
    start, end = span
    (picture,) = VideoFile(video).pictures([(start + end) / 2], skip_to=start)
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def without_folder(text: str, video: Path) -> str:
    """A message that names the video as its visitor does, and not by the folder that it was uploaded to."""
    return text.replace(f"{video.parent}{os.sep}", "")


class ChatServer:
    """Replies to the page's messages. Each tab keeps its own history, and sends it with every question."""

    def __init__(self, assistant: Assistant, uploads: Path) -> None:
        self.assistant = assistant
        self.uploads = uploads
        self.open_conversation = lru_cache(KEPT_VIDEOS)(assistant.open)
        self.model_in_use = threading.Lock()
        self.file_warnings: list[str] = []  # what VideoFile has logged; each begins with its file's path
        logging.getLogger(VideoFile.__module__).addFilter(self._keep_warning)

    def reply(self, message: dict[str, Any]) -> dict[str, Any]:
        """The answer to a tab's question, or with no question its video's first frame."""
        video = Path(message["video"]).resolve()
        if not (video.is_relative_to(self.uploads) and video.is_file()):
            return {"absent": True, "problem": "The server does not have the video."}
        try:
            with self.model_in_use:
                if "question" not in message:
                    return {"picture": picture_of(video, (0, 0))}
                return self._ask(video, message["question"], message["caption"], message["history"])
        except UserError as error:
            return {"problem": without_folder(str(error), video)}
        except Exception as error:  # with no reply, the tab would ask again for ever
            traceback.print_exc()
            return {"problem": f"{type(error).__name__}: {error}"}

    def _ask(self, video: Path, question: str, caption: str, history: list[list[str]]) -> dict[str, Any]:
        conversation = self.open_conversation(video, caption=caption.strip())
        conversation.history = [Turn(*turn) for turn in history]
        answer = conversation.ask(question)
        about_file = [without_folder(text, video) for text in self.file_warnings if text.startswith(f"{video}:")]
        return {
            "text": answer.text,
            "span": answer.span,
            "truncated": answer.truncated,
            "picture": picture_of(video, answer.span) if answer.span else None,
            "warnings": about_file + conversation.warnings,
            "model": self.assistant.name,
        }

    def _keep_warning(self, record: logging.LogRecord) -> bool:
        """A logging filter that lets every record through."""
        if record.getMessage() not in self.file_warnings:
            self.file_warnings.append(record.getMessage())
        return True


def make_page(gr: Any, assistant: Assistant, uploads: Path, max_upload_bytes: int) -> Any:
    """The page. It uses none of Gradio's events, as they reload the tab when the connection is lost."""
    server = ChatServer(assistant, uploads)

    def reply(message: dict[str, Any]) -> dict[str, Any]:  # Gradio marks what it is given, which a method forbids
        return server.reply(message)

    with gr.Blocks(title="avdialog", analytics_enabled=False, delete_cache=(600, KEEP_UPLOADS_SECONDS)) as page:
        gr.HTML(
            html_template=Path(__file__).with_suffix(".html").read_text("utf-8"),
            js_on_load=Path(__file__).with_suffix(".js").read_text("utf-8"),
            server_functions=[reply],
            apply_default_css=False,
            model=assistant.name,
            reads_caption=assistant.reads_caption,
            megabytes=max_upload_bytes / 1e6,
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
