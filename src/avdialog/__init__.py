"""Audio-visual dialog: MST-MIXER, the AVSD benchmarks and their official scores."""

__version__ = "0.1.0"
