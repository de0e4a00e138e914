"""The mixer, the backbones that carry it, and their files."""
