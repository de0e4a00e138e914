"""Making all extractors' inputs from one decoding of each video, in threads that run ahead of the device."""

import heapq
import itertools
import os
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from avdialog.extract.decode import Video
from avdialog.extract.encoders import Extractor

T = TypeVar("T")
Input = tuple[str, Any]  # an extractor's name, and one of its inputs
_Step = tuple[str, Callable[[], Any]]  # the same, with a function that makes the input from what has been decoded

MOST_WORKERS = 16
MOST_WAITING = 96  # the inputs of one video that may wait for the device: all of a short one's


def inputs_of(video: Video, extractors: Mapping[str, Extractor], helpers: int = 0) -> Iterator[Input]:
    """Every extractor's inputs, each in their order. So many `helpers` make them while the decoding goes on.

    Beside the helpers', no more than one input's frames or sound are held.
    """
    steps = _steps(video, extractors)
    inputs = _with_helpers(steps, helpers) if helpers else ((name, make()) for name, make in steps)
    return ((name, made) for name, made in inputs if made is not None)


def _with_helpers(steps: Iterator[_Step], helpers: int) -> Iterator[Input]:
    with ThreadPoolExecutor(helpers) as threads:
        begun: deque[tuple[str, Future[Any]]] = deque()
        for name, make in steps:
            begun.append((name, threads.submit(make)))
            if len(begun) > helpers:
                oldest, making = begun.popleft()
                yield oldest, making.result()
        yield from ((name, making.result()) for name, making in begun)


def _steps(video: Video, extractors: Mapping[str, Extractor]) -> Iterator[_Step]:
    yield from _picture_steps(video, extractors)
    rates = {extractor.sound_rate for extractor in extractors.values() if extractor.sound_rate}
    for rate in sorted(rates):
        listening = {name: extractor for name, extractor in extractors.items() if extractor.sound_rate == rate}
        yield from _sound_steps(video, listening, rate)


def _picture_steps(video: Video, extractors: Mapping[str, Extractor]) -> Iterator[_Step]:
    frames_in_input = {}
    wanted = []  # the time of each picture, and the name of the extractor that wants it
    for name, extractor in extractors.items():
        times = extractor.frame_times(video)
        if times is not None:
            frames_in_input[name] = times.shape[1]
            wanted += [(time, name) for time in times.ravel().tolist()]
    if not wanted:
        return
    wanted.sort()

    gathered = defaultdict(list)
    for (_, name), picture in zip(wanted, video.pictures([time for time, _ in wanted]), strict=True):
        gathered[name].append(picture)
        if len(gathered[name]) == frames_in_input[name]:
            yield name, partial(extractors[name].from_pictures, gathered.pop(name))


def _sound_steps(video: Video, extractors: Mapping[str, Extractor], rate: int) -> Iterator[_Step]:
    def timed_windows(name: str, pieces: Iterable[np.ndarray]) -> Iterator[tuple[int, str, int, np.ndarray]]:
        end = 0
        for number, window in enumerate(extractors[name].windows(video, pieces)):
            end += len(window)
            yield end, name, number, window

    copies = itertools.tee(video.sound(rate), len(extractors))
    # In the order of their ends, so that no extractor falls behind and makes the sound pile up.
    for _, name, number, window in heapq.merge(*map(timed_windows, extractors, copies), key=lambda timed: timed[0]):
        if extractors[name].needs_window(video, number):
            yield name, partial(extractors[name].from_sound, video, window)


@contextmanager
def running_ahead(sources: Iterable[Iterator[T]], workers: int | None = None) -> Iterator[Iterator[Iterator[T]]]:
    """The same iterators in the same order, of which the next few are run by threads. Each must be read to its end.

    Threads, as FFmpeg and Pillow work outside Python's lock, and processes would have to copy every frame.
    """
    workers = workers or min(usable_cores(), MOST_WORKERS)
    stopped = threading.Event()

    def started(threads: ThreadPoolExecutor) -> Iterator[Iterator[T]]:
        ahead: deque[Iterator[T]] = deque()
        for source in sources:
            ahead.append(_in_thread(source, threads, stopped))
            if len(ahead) > 2 * workers:  # so that no thread waits for one slow video
                yield ahead.popleft()
        yield from ahead

    threads = ThreadPoolExecutor(workers)
    try:
        yield started(threads)
    finally:
        stopped.set()
        threads.shutdown(cancel_futures=True)


def _in_thread(source: Iterator[T], threads: ThreadPoolExecutor, stopped: threading.Event) -> Iterator[T]:
    waiting: queue.Queue[Any] = queue.Queue(MOST_WAITING)
    end = object()

    def put(item: Any) -> None:
        while not stopped.is_set():
            with suppress(queue.Full):
                return waiting.put(item, timeout=0.1)

    def fill() -> None:
        try:
            for item in itertools.takewhile(lambda _: not stopped.is_set(), source):
                put(item)
        finally:
            put(end)

    def drain() -> Iterator[T]:
        while (item := waiting.get()) is not end:
            yield item
        filling.result()  # raises what the source did

    filling = threads.submit(fill)
    return drain()


def usable_cores() -> int:
    """Those that this process may use: on a cluster, far fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
