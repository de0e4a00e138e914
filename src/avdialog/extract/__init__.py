"""From a video file to streams and a transcript."""
