"""A file that is still open as Python exits is closed quietly."""

import wave

import pytest

from avdialog.extract.decode import VideoReader


def test_a_file_closes_after_the_decoders_module_is_emptied(tmp_path, monkeypatch):
    av = pytest.importorskip("av")
    path = tmp_path / "sound.wav"
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16000))
    pieces = VideoReader(path).sound(8000, is_causal=False)
    next(pieces)
    monkeypatch.setattr(av, "FFmpegError", None)
    pieces.close()
    assert next(pieces, None) is None
