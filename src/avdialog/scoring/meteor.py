"""METEOR 1.5, by the official Java program."""

import importlib.util
import queue
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from avdialog.errors import UserError, install_hint
from avdialog.scoring.statistics import Statistic

SILENCE_SECONDS = 120.0
_STATISTICS = 23


def _jar() -> Path | None:
    package = importlib.util.find_spec("pycocoevalcap")
    folders = (package and package.submodule_search_locations) or []
    return next((jar for folder in folders if (jar := Path(folder, "meteor", "meteor-1.5.jar")).is_file()), None)


def why_unavailable() -> str | None:
    needs = [install_hint("meteor")] * (_jar() is None) + ["install Java 8 or newer"] * (shutil.which("java") is None)
    return f"METEOR is left out. To get it, {' and '.join(needs)}." if needs else None


def meteor_statistic(answers: Sequence[Sequence[str]], references: Sequence[Sequence[Sequence[str]]]) -> Statistic:
    """METEOR's match counts for each answer, from the Java program, with its formula on their sums."""
    requests = [
        " ||| ".join(["SCORE", *(" ".join(words).replace("|||", "") for words in [*theirs, answer])])
        for answer, theirs in zip(answers, references, strict=True)
    ]
    counts = np.array(_ask(requests))
    # An answer that matches a reference whole, in one chunk, has no fragmentation.
    whole = (counts[:, 21] == counts[:, 0]) & (counts[:, 22] == counts[:, 1]) & (counts[:, 20] == 1)
    counts[whole, 20] = 0
    return Statistic(counts, _from_counts)


def _from_counts(counts: np.ndarray) -> np.ndarray:
    """METEOR from summed counts, with the constants for English.

    Columns: words and function words of the answer and the reference (4); for each of four matchers, the matched
    content and function words of both (16); chunks; and matched words of both (2).
    """
    alpha, beta, gamma, delta = 0.85, 0.2, 0.6, 0.75
    matched = np.array([1.0, 0.6, 0.8, 0.6]) @ counts[..., 4:20].reshape(*counts.shape[:-1], 4, 4)
    words, function_words = counts[..., 0:2], counts[..., 2:4]
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = (delta * matched[..., :2] + (1 - delta) * matched[..., 2:]) / (
            delta * (words - function_words) + (1 - delta) * function_words
        )
        mean = 1 / ((1 - alpha) / shares[..., 0] + alpha / shares[..., 1])
        fragmentation = counts[..., 20] / counts[..., 21:].mean(-1)
        return np.nan_to_num(mean * (1 - gamma * fragmentation**beta))


def _ask(requests: list[str]) -> list[list[float]]:
    locale = ["-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]
    jar = _jar()
    assert jar is not None
    # Requests come from a file, so that a Java which stops reading cannot block us.
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile() as questions,
        tempfile.TemporaryFile() as complaints,
    ):
        # The program finds its data by a URL, which it gets wrong if its own path has a space.
        Path(folder, "data").symlink_to(jar.parent / "data")
        options = ["-", "-", "-stdio", "-l", "en", "-norm"]
        command = ["java", "-Xmx2G", *locale, "-jar", shutil.copy(jar, folder), *options]
        questions.write("".join(f"{request}\n" for request in requests).encode())
        questions.seek(0)
        try:
            java = subprocess.Popen(command, stdin=questions, stdout=subprocess.PIPE, stderr=complaints)
        except OSError as error:
            raise _failure(f"Java did not start ({error.strerror})") from error
        lines: queue.Queue[bytes | None] = queue.Queue()
        threading.Thread(target=_forward, args=(java.stdout, lines), daemon=True).start()
        try:
            return [_next_counts(lines, complaints) for _ in requests]
        finally:
            java.kill()
            java.wait()


def _forward(output: IO[bytes], lines: "queue.Queue[bytes | None]") -> None:
    with output:
        for line in output:
            lines.put(line)
    lines.put(None)


def _next_counts(lines: "queue.Queue[bytes | None]", complaints: IO[bytes]) -> list[float]:
    line = b""
    for _ in range(20):  # Java may print a few warnings of its own first
        try:
            received = lines.get(timeout=SILENCE_SECONDS)
        except queue.Empty:
            raise _failure(f"Java was silent for {SILENCE_SECONDS:g} seconds") from None
        if received is None:
            complaints.seek(0)
            said = " ".join((complaints.read(300) or line).decode(errors="replace").split())
            raise _failure(f"Java stopped early ({said or 'without a message'})")
        line = received
        with suppress(ValueError):
            if len(counts := [float(field) for field in line.replace(b",", b".").split()]) == _STATISTICS:
                return counts
    raise _failure(f"Java printed {line[:80]!r} instead of statistics")


def _failure(cause: str) -> UserError:
    return UserError(f"METEOR failed: {cause}. Use --no-meteor to get the other scores.")
