"""The usual names of a table's columns."""

# The columns that are taken where the settings name none, in the order that they are tried.
VIDEO_COLUMNS = [
    *("video", "videos", "video_id", "video_name", "video_path", "video_file", "videoid", "vid", "vid_name"),
    *("clip", "clip_id", "clip_name", "youtube_id", "image_id", "file_name", "filename"),
]
PICTURE_COLUMNS = ["image", "images", "image_path", "image_name", "image_file", "img", "picture", "photo"]
MESSAGE_COLUMNS = ["messages", "conversations"]
QUESTION_COLUMNS = ["question_text", "text", "problem"]
ANSWER_COLUMNS = ["correct_answer", "label", "correct_option", "solution"]
# Beside an answer's wording, these may give the right option.
KEY_COLUMNS = [
    f"{right}_{option}"
    for right in ("correct", "right", "answer", "gt", "gold")
    for option in ("option", "choice", "letter", "key", "label", "index", "idx")
]
LETTER_COLUMNS = [*ANSWER_COLUMNS, "letter", "gt", "ground_truth"]  # and these, if they hold letters
SOUND_COLUMNS = ["audio", "audios", "audio_path", "audio_file", "audio_name", "audio_url", "sound", "sound_file", "wav"]
DURATION_COLUMNS = ["duration", "video_duration", "duration_category"]
NESTING_COLUMNS = ["questions", "qa", "qas", "qa_pairs"]
ID_COLUMNS = ["question_id", "qid", "id", "uid", "index", "idx"]
TYPE_COLUMNS = ["question_type", "task_type", "type", "task", "category"]

REJECTED = "rejected"  # is read only when it is named

TIMES = ("time", "start", "end")  # the names of a turn's fields, and of their settings in `dataset.columns`
