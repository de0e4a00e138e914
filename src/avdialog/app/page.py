"""The page in the browser: upload a video, and ask about it."""

import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from avdialog.app.server import ChatServer, Message
from avdialog.errors import UserError, import_extra
from avdialog.inference.assistant import Assistant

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
    scripts = [(folder / name).read_text("utf-8") for name in ("requests.js", "page.js")]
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
