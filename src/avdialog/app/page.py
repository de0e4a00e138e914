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


def picture_of(video: Path, span: Span) -> str:
    """The frame in the middle of a span, as a data URL."""
    (picture,) = VideoFile(video).pictures([sum(span) / 2], skip_to=span[0])
    picture.save(jpeg := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def make_page(gr: Any, assistant: Assistant, uploads: Path, max_upload_bytes: int) -> Any:
    """The page. It uses none of Gradio's events, as they reload the tab when the connection is lost."""
    opened, model_in_use = lru_cache(8)(assistant.open), threading.Lock()
    logged: dict[str, bool] = {}  # VideoFile's warnings, each of which begins with its file
    logging.getLogger(VideoFile.__module__).addFilter(lambda record: logged.setdefault(record.getMessage(), True))

    def ask(video: Path, question: str, caption: str, history: list[list[str]]) -> dict[str, Any]:
        conversation = opened(video, caption=caption.strip())
        conversation.history = [Turn(*turn) for turn in history]
        answer = conversation.ask(question)
        of_file = [text.removeprefix(f"{video.parent}{os.sep}") for text in logged if text.startswith(f"{video}:")]
        return answer._asdict() | {
            "truncated": answer.truncated,
            "picture": answer.span and picture_of(video, answer.span),
            "warnings": of_file + conversation.warnings,
            "model": assistant.name,
        }

    def reply(message: dict[str, Any]) -> dict[str, Any]:
        """The answer to a tab's question, or with no question its video's first frame."""
        video = Path(message.pop("video")).resolve()
        if not (video.is_relative_to(uploads) and video.is_file()):
            return {"absent": True, "problem": "The server does not have the video."}
        try:
            with model_in_use:
                return ask(video, **message) if message else {"picture": picture_of(video, (0, 0))}
        except UserError as error:
            return {"problem": str(error).replace(f"{video.parent}{os.sep}", "")}
        except Exception as error:  # with no reply, the tab would ask again for ever
            traceback.print_exc()
            return {"problem": f"{type(error).__name__}: {error}"}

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
