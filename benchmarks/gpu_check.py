"""Measure a GPU and check it, in about ten minutes and with no download: make gpu-check

The most important figure comes first, and each is printed and written as it comes. Every part runs in a process of its
own, on made-up data and random weights, so that one which fails or hangs loses no other.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import IO

import torch

import avdialog
from avdialog.errors import first_line
from avdialog.report.render import Table, render
from benchmarks.gpu import correctness, large_model, recipe
from benchmarks.gpu.rows import NotRun, Row, Setup
from benchmarks.workload import hardware

Part = Callable[[Setup], Iterator[Row]]

# The measurements run one by one, and then the checks side by side.
MEASUREMENTS: dict[str, Part] = {"recipe": recipe.recipe, "7b": large_model.large_model, "compiled": recipe.compiled}
CHECKS: dict[str, Part] = {name: partial(correctness.check, name) for name in correctness.CHECKS}
PARTS = MEASUREMENTS | CHECKS
ALL_CHECKS = "checks"

FAILED = "FAILED"
ROW_MARK = "row: "  # begins a line of a part's output that is a row
BYTES_OF_A_CHECK = 2e9  # on the device, with CUDA's own


def run_here(name: str, setup: Setup) -> Iterator[Row]:
    """A part's rows, and one more if it fails."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        try:
            yield from PARTS[name](setup)
        except NotRun as reason:
            yield Row(name, "not run", "", str(reason))
        except Exception as error:  # whatever it is, it is a finding
            traceback.print_exc()
            yield Row(name, FAILED, "", f"{type(error).__name__}: {first_line(error)}")


def run_apart(name: str, setup: Setup, seconds: float, log: IO[str]) -> Iterator[Row]:
    """The same from another process, which is stopped after so long. All else that it prints goes to the log."""
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", setup.device, "--here", name, *setup.overrides]
    paths = os.pathsep.join(filter(None, [str(recipe.ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:  # a process that is stopped leaves its files
        environment = os.environ | {"PYTHONPATH": paths, "TMPDIR": folder}
        start = time.monotonic()
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True, process_group=0
        ) as process:
            timer = threading.Timer(seconds, _stop, [process.pid])
            timer.start()
            try:
                for line in process.stdout or ():
                    if line.startswith(ROW_MARK):
                        yield Row(*json.loads(line.removeprefix(ROW_MARK)))
                process.wait()
            finally:
                timer.cancel()
                _stop(process.pid)
    if process.returncode:
        is_late = time.monotonic() - start >= seconds
        cause = f"stopped after {seconds:.0f} s; raise --seconds" if is_late else f"exit code {process.returncode}"
        yield Row(name, FAILED, "", cause)


def _stop(group: int) -> None:
    """End a part's process, and those that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def run_parts(names: Sequence[str], setup: Setup, seconds: float, log: IO[str]) -> Iterator[Row]:
    for name in MEASUREMENTS:
        if name in names:
            yield from run_apart(name, setup, seconds, log)
    at_once = os.cpu_count() or 1
    if setup.device == "cuda":
        at_once = min(at_once, int(torch.cuda.get_device_properties(0).total_memory / BYTES_OF_A_CHECK))
    checks = [name for name in CHECKS if name in names]
    with ThreadPoolExecutor(max(1, at_once)) as pool:
        for rows in pool.map(lambda name: list(run_apart(name, setup, seconds, log)), checks):
            yield from rows


def as_markdown(rows: list[Row], setup: Setup, arguments: Sequence[str]) -> str:
    """The table, after its command and all that it ran on."""
    command = shlex.join(["python", "-m", "benchmarks.gpu_check", *arguments]) if arguments else "make gpu-check"
    versions = [f"{package} {version(package)}" for package in ("transformers", "peft")]
    if setup.device == "cuda":
        versions.append(f"CUDA {torch.version.cuda}")
    size = "tiny sizes, so that no figure means anything" if setup.is_tiny else "real sizes"
    table = Table(["", "result", "aim", "details"], [list(row) for row in rows], text_columns=4)
    return (
        f"```sh\n{command}\n```\n\n"
        f"{hardware(setup.device)}, {', '.join(versions)}, avdialog {avdialog.__version__}.\n"
        f"The measurements have random weights and made-up data of {size}. A figure with a range is a median, with the "
        "least and the most. The checks have tiny models.\n\n"
        f"{render(table, 'markdown')}\n"
    )


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="`cpu` tries the code, at a tiny size"
    )
    parser.add_argument("--only", action="append", choices=[ALL_CHECKS, *PARTS], help="a part to run; may be repeated")
    parser.add_argument("--seconds", type=float, default=420, help="a part's time limit (default: 420)")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), help="the table; a .log lies beside it")
    parser.add_argument("--here", choices=PARTS, help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for the measurements")
    args = parser.parse_args(arguments)
    setup = Setup(args.device, args.overrides)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU.")
    if args.here:
        for row in run_here(args.here, setup):
            print(f"\n{ROW_MARK}{json.dumps(row)}", flush=True)
        return 0

    names = args.only or list(PARTS)
    if ALL_CHECKS in names:
        names += CHECKS
    log_path = args.out.with_suffix(".log")
    print(f"{hardware(args.device)}. The parts' own output goes to {log_path}.", flush=True)
    rows = []
    with log_path.open("w") as log:
        for row in run_parts(names, setup, args.seconds, log):
            rows.append(row)
            print(
                " | ".join(filter(None, [row.what, row.result, row.aim and f"aim: {row.aim}", row.details])), flush=True
            )
            args.out.write_text(as_markdown(rows, setup, arguments))
    print(f"The table is in {args.out}.")
    return int(any(row.result == FAILED for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
