"""An assistant with no model, which a test can hold up. `python -m tests.app.stand_in PORT MB NAME` serves it."""

import itertools
import sys
from pathlib import Path
from time import sleep

from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Turn
from avdialog.errors import UserError

ONLY_SPEECH = "This model hears only speech."


def wait_while(file):
    while Path(file).exists():
        sleep(0.05)


class StandInConversation:
    def __init__(self, video, caption):
        self.video = video
        self.caption = caption
        self.history = []
        self.warnings = [ONLY_SPEECH]
        if "silent" in video.name:
            self.warnings.append(f"{video} has no sound.")

    def ask(self, question, on_text=None, *, time=None):
        if question == "Think aloud":
            on_text("Well, it")
        if question == "Go on and on":
            for lines in itertools.count(1):  # until the test lets it end
                on_text("word\n" * 5 * lines)
                sleep(0.1)
                if not Path("hold answer").exists():
                    break
        wait_while("hold answer")
        if question == "Warn me":
            self.warnings.append("The history is too long.")
        if question == "Say nothing":
            return Answer("")
        if question == "Break the reply":
            return Answer("no JSON has this: \ud800")
        number = len(self.history) + 1
        text = f"Answer {number} about {self.video.name} {self.caption}".strip()
        if question.endswith("When?"):
            text = f"{question} {time} after {[turn.time for turn in self.history]}"
        self.history.append(Turn(question, text, time=time))
        if time is not None:
            return Answer(text, (max(0, time - 1.5), time))
        return Answer(text, (number - 1.0, number - 0.5))


class StandIn:
    reads_caption = True

    def __init__(self, name="stand-in"):
        self.name = name

    def open(self, video, caption="", summary=""):
        wait_while("hold video")
        if "unwelcome" in video.name:
            raise UserError(f"{video} has no features.")
        return StandInConversation(video, caption)


if __name__ == "__main__":
    from avdialog.app.page import serve

    port, megabytes, name = sys.argv[1:]
    serve(lambda: StandIn(name), int(port), round(float(megabytes) * 1e6))
