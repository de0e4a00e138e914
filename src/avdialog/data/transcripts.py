"""What is said in a video, in place of its caption."""

from dataclasses import replace
from pathlib import Path

from avdialog.data.dialog import Dialog
from avdialog.data.origins import OriginCheck, Origins
from avdialog.errors import UserError, some_of
from avdialog.files.dialogs import video_key
from avdialog.files.extracted import TRANSCRIPT, read_record


def with_transcripts(dialogs: list[Dialog], features: Path) -> tuple[list[Dialog], Origins]:
    """Also gives what made the transcripts."""
    folder = features / TRANSCRIPT
    files = {video_key(path.stem): path for path in folder.glob("[!.]*.json")}
    videos = dict.fromkeys(dialog.video for dialog in dialogs)
    if missing := [video for video in videos if video_key(video) not in files]:
        raise UserError(
            f"{folder} has no transcript of {len(missing)} of {len(videos)} videos ({some_of(missing)}). "
            "`avdialog extract --streams transcript` makes them."
        )
    records = {video: record for video in videos if (record := read_record(files[video_key(video)]))}
    found = OriginCheck()
    for video, record in records.items():
        found.add(f"the video {video}", {TRANSCRIPT: record.origin})
    changed = [replace(dialog, caption=records[dialog.video].text or "", summary="") for dialog in dialogs]
    return changed, found.origins
