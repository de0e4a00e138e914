"""A decoded video frame as a player displays it."""

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFilter import Color3DLUT

LONGEST_SIDE = 1024  # larger pictures are scaled down as they are decoded

# Colour codes of ITU-T H.273. PQ and HLG are the two transfer functions of HDR video.
_BT709 = 1
_PQ = 16
_HLG = 18


def limited_size(width: float, height: float) -> tuple[int, int]:
    """The size in whole pixels, scaled down if need be to `LONGEST_SIDE`."""
    scale = min(1, LONGEST_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def displayed(frame: Any, pixel_aspect: float, reformatter: Any) -> "Image":
    """The frame with square pixels, in standard dynamic range, and mirrored and turned by its display matrix.

    One `reformatter` serves all of a video's frames, as it takes longer to set up than to use.
    """
    from PIL import Image, ImageOps

    width, height = limited_size(frame.width * pixel_aspect, frame.height)
    picture = Image.fromarray(reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray())
    if frame.color_trc in (_PQ, _HLG):
        picture = picture.filter(_hdr_to_sdr(frame.color_trc, frame.color_primaries))
    if _is_mirrored(frame):
        picture = ImageOps.flip(picture)  # `rotation` is the angle of the x axis, so the mirror is in y
    if frame.rotation:
        picture = picture.rotate(frame.rotation, expand=True)
    return picture


def _is_mirrored(frame: Any) -> bool:
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return False
    matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)
    return np.linalg.det(matrix[:2, :2]) < 0


@cache
def _hdr_to_sdr(transfer: int, primaries: int) -> "Color3DLUT":
    """FFmpeg's tone mapping to BT.709 as a lookup table, since each new scaler takes seconds to work it out."""
    from av import VideoFrame
    from PIL.ImageFilter import Color3DLUT

    # Convert one frame that holds every colour of a 65 × 65 × 65 grid.
    levels = np.linspace(0, 65535, 65).round().astype(np.uint16)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    colours = np.stack([red, green, blue], -1).reshape(len(levels), -1, 3)
    frame = VideoFrame.from_ndarray(colours, format="rgb48le")
    frame.color_trc = transfer
    frame.color_primaries = primaries
    mapped = frame.to_ndarray(dst_color_trc=_BT709, dst_color_primaries=_BT709)
    return Color3DLUT(len(levels), mapped.ravel().astype(np.float32) / 65535)
