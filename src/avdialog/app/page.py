"""The page in the browser: upload a video, and ask about it."""

import html
import os
import signal
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avdialog.errors import UserError, import_extra
from avdialog.extract.video import VideoFile
from avdialog.inference.assistants import Assistant, Conversation
from avdialog.scoring.spans import Span

HOST = "127.0.0.1"
KEEP_UPLOADS_SECONDS = 6 * 3600

_SEEK = (
    "(start) => { const player = document.querySelector('#video video'); player.currentTime = start; player.play() }"
)


@dataclass
class Visit:
    """Gradio keeps one for each open tab."""

    about: tuple[str, str] | None = None  # the upload and its caption
    conversation: Conversation | None = None

    def messages(self) -> list[dict[str, Any]]:
        turns = self.conversation.history if self.conversation else []
        pairs = (pair for turn in turns for pair in (("user", turn.question), ("assistant", turn.answer)))
        return [{"role": role, "content": html.escape(text or "")} for role, text in pairs]  # the chat shows HTML


def make_page(gr: Any, assistant: Assistant, max_upload_bytes: int) -> Any:
    def ask(visit: Visit, upload: str | None, caption: str, question: str) -> tuple[Any, ...]:
        try:
            if not upload:
                raise UserError("Upload a video first.")
            if visit.conversation is None or visit.about != (upload, caption):
                visit.conversation, visit.about = assistant.open(upload, caption=caption), (upload, caption)
            span = visit.conversation.ask(question).span
            moment = show_moment(Path(upload), span) if span else no_moment()
        except UserError as error:
            # A text box, since Gradio's own error messages are HTML.
            text = str(error).replace(f"{Path(upload).parent}{os.sep}", "") if upload else str(error)
            return gr.skip(), gr.skip(), gr.update(value=text, visible=True), *[gr.skip()] * len(no_moment())
        return visit.messages(), "", gr.update(visible=False), *moment

    def show_moment(video: Path, span: Span) -> tuple[Any, ...]:
        (picture,) = VideoFile(video).pictures([sum(span) / 2], skip_to=span[0])
        label = f"Play from the moment: {span[0]:.1f} to {span[1]:.1f} s"
        return gr.update(value=picture, visible=True), gr.update(value=label, visible=True), span[0]

    def no_moment() -> tuple[Any, ...]:
        return gr.update(value=None, visible=False), gr.update(visible=False), 0

    def start_again(visit: Visit) -> tuple[Any, ...]:
        visit.conversation = None
        return [], gr.update(visible=False), *no_moment()

    with gr.Blocks(title="avdialog", analytics_enabled=False, delete_cache=(600, KEEP_UPLOADS_SECONDS)) as page:
        visit = gr.State(Visit())
        with gr.Row():
            with gr.Column():
                label = f"Video, up to {max_upload_bytes / 1e6:g} MB"
                video = gr.Video(label=label, sources=["upload"], include_audio=True, height=320, elem_id="video")
                caption = gr.Textbox(label="Caption, if you have one", max_lines=3)
                frame = gr.Image(
                    label="What the answer attended to",
                    buttons=[],
                    height=160,
                    visible=False,
                    interactive=False,
                    elem_id="moment",
                )
                seek, start = gr.Button(visible=False, elem_id="seek"), gr.Number(visible="hidden")
            with gr.Column():
                chat = gr.Chatbot(
                    label=assistant.name, render_markdown=False, latex_delimiters=[], height=420, buttons=[]
                )
                question = gr.Textbox(
                    label="Question",
                    placeholder="Ask about the video",
                    submit_btn=True,
                    max_lines=1,
                    elem_id="question",
                )
                problem = gr.Textbox(label="Problem", visible=False, interactive=False, elem_id="problem")
        moment = [frame, seek, start]
        # One question at a time, as all visitors share the model.
        private = {"api_visibility": "private", "concurrency_id": "model", "concurrency_limit": 1}
        inputs = [visit, video, caption, question]
        question.submit(ask, inputs, [chat, question, problem, *moment], show_progress_on=chat, **private)
        gr.on([video.upload, video.clear, chat.clear], start_again, visit, [chat, problem, *moment], **private)
        seek.click(None, start, js=_SEEK)
    return page


def serve(load: Callable[[], Assistant], port: int, max_upload_bytes: int) -> None:
    """Serve the assistant that `load` gives, until Ctrl-C.

    Uploads go to a folder that only this user can read, which is then removed.
    """
    with tempfile.TemporaryDirectory(prefix="avdialog-") as uploads:
        os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=uploads)
        gr = import_extra("gradio", "app", "The page")
        page = make_page(gr, load(), max_upload_bytes)
        try:
            _, address, _ = page.launch(
                server_name=HOST,
                server_port=port,
                share=False,
                ssr_mode=False,
                max_file_size=max_upload_bytes,
                theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
                footer_links=[],
                css="#video [aria-label^=Trim], #video [aria-label^=Reset] { display: none }",  # no editing here
                enable_monitoring=False,
                quiet=True,
                prevent_thread_lock=True,
            )
        except OSError as error:
            raise UserError(f"Cannot listen on {HOST}:{port}; it may be in use. Give another --port.") from error
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the uploads are removed then too
        print(f"Open {address} in a browser. Ctrl-C stops the server.", flush=True)
        page.block_thread()
