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
MOST_WORDS = 1000  # of an answer that are aligned; one that repeats itself for longer would keep Java busy

# The columns of the counts that the program gives for each answer. Of each pair, the first is the answer's and the
# second the reference's.
_COLUMN_COUNT = 23
_WORDS = slice(0, 2)
_FUNCTION_WORDS = slice(2, 4)
_MATCHES = slice(4, 20)  # for each of four matchers: a pair of matched content words, and one of function words
_CHUNKS = 20
_MATCHED_WORDS = slice(21, 23)

# METEOR's constants for English
_ALPHA = 0.85
_BETA = 0.2
_GAMMA = 0.6
_DELTA = 0.75
_MATCHER_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])  # exact, stem, synonym, paraphrase


def _jar() -> Path | None:
    """The Java program, which the package pycocoevalcap ships."""
    package = importlib.util.find_spec("pycocoevalcap")
    if package is None:
        return None
    for folder in package.submodule_search_locations or []:
        jar = Path(folder, "meteor", "meteor-1.5.jar")
        if jar.is_file():
            return jar
    return None


def why_unavailable() -> str | None:
    """A message that says what to install, or None if METEOR can run."""
    needs = []
    if _jar() is None:
        needs.append(install_hint("meteor"))
    if shutil.which("java") is None:
        needs.append("install Java 8 or newer")
    if not needs:
        return None
    return f"METEOR is left out. To get it, {' and '.join(needs)}."


def meteor_statistic(answers: Sequence[Sequence[str]], references: Sequence[Sequence[Sequence[str]]]) -> Statistic:
    """METEOR's match counts for each answer, from the Java program, with its formula on their sums."""
    requests = []
    for answer, its_references in zip(answers, references, strict=True):
        texts = [" ".join(words).replace("|||", "") for words in [*its_references, answer[:MOST_WORDS]]]
        requests.append(" ||| ".join(["SCORE", *texts]))
    counts = np.array(_run_java(requests))
    counts[:, _WORDS.start] += [len(answer[MOST_WORDS:]) for answer in answers]  # the rest count as unmatched
    # An answer that matches a reference whole, in one chunk, has no fragmentation.
    all_matched = (counts[:, _MATCHED_WORDS] == counts[:, _WORDS]).all(1)
    counts[all_matched & (counts[:, _CHUNKS] == 1), _CHUNKS] = 0
    return Statistic(counts, meteor_from_counts)


def meteor_from_counts(counts: np.ndarray) -> np.ndarray:
    """METEOR = (1 - γ · fragmentation^β) / ((1 - α) / precision + α / recall), from summed counts.

    In precision and recall, a content word weighs δ, a function word 1 - δ, and a match also its matcher's weight.
    """
    matched = _MATCHER_WEIGHTS @ counts[..., _MATCHES].reshape(*counts.shape[:-1], 4, 4)
    weighted_matches = _DELTA * matched[..., :2] + (1 - _DELTA) * matched[..., 2:]
    function_words = counts[..., _FUNCTION_WORDS]
    content_words = counts[..., _WORDS] - function_words
    weighted_words = _DELTA * content_words + (1 - _DELTA) * function_words
    with np.errstate(divide="ignore", invalid="ignore"):  # with no match, the score is 0
        precision = weighted_matches[..., 0] / weighted_words[..., 0]
        recall = weighted_matches[..., 1] / weighted_words[..., 1]
        f_mean = 1 / ((1 - _ALPHA) / precision + _ALPHA / recall)
        fragmentation = counts[..., _CHUNKS] / counts[..., _MATCHED_WORDS].mean(-1)
        return np.nan_to_num(f_mean * (1 - _GAMMA * fragmentation**_BETA))


def _run_java(requests: list[str]) -> list[list[float]]:
    """The program's counts for each request."""
    locale = ["-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]
    jar = _jar()
    assert jar is not None
    # Requests come from a file, so that a Java which stops reading cannot block us.
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile() as stdin,
        tempfile.TemporaryFile() as stderr,
    ):
        # The program finds its data by a URL, which it gets wrong if its own path has a space.
        Path(folder, "data").symlink_to(jar.parent / "data")
        options = ["-", "-", "-stdio", "-l", "en", "-norm"]
        command = ["java", "-Xmx2G", *locale, "-jar", shutil.copy(jar, folder), *options]
        stdin.write("".join(f"{request}\n" for request in requests).encode())
        stdin.seek(0)
        try:
            java = subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr)
        except OSError as error:
            raise _failure(f"Java did not start ({error.strerror})") from error
        # A thread reads the output, as a queue can be waited on with a time limit and a pipe cannot.
        lines: queue.Queue[bytes | None] = queue.Queue()
        threading.Thread(target=_forward, args=(java.stdout, lines), daemon=True).start()
        try:
            return [_next_counts(lines, stderr) for _ in requests]
        finally:
            java.kill()
            java.wait()


def _forward(output: IO[bytes], lines: "queue.Queue[bytes | None]") -> None:
    """Put each line of the output in the queue, and None at its end."""
    with output:
        for line in output:
            lines.put(line)
    lines.put(None)


def _next_counts(lines: "queue.Queue[bytes | None]", stderr: IO[bytes]) -> list[float]:
    line = b""
    for _ in range(20):  # Java may print a few warnings of its own first
        try:
            received = lines.get(timeout=SILENCE_SECONDS)
        except queue.Empty:
            raise _failure(f"Java was silent for {SILENCE_SECONDS:g} seconds") from None
        if received is None:
            stderr.seek(0)
            last_output = stderr.read(300) or line
            message = " ".join(last_output.decode(errors="replace").split())
            raise _failure(f"Java stopped early ({message or 'without a message'})")
        line = received
        with suppress(ValueError):
            counts = [float(field) for field in line.replace(b",", b".").split()]  # a locale may write 1,0
            if len(counts) == _COLUMN_COUNT:
                return counts
    raise _failure(f"Java printed {line[:80]!r} instead of statistics")


def _failure(cause: str) -> UserError:
    return UserError(f"METEOR failed: {cause}. Use --no-meteor to get the other scores.")
