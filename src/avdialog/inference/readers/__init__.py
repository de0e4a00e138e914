"""The ways in which a model gets at a video: as streams of features, or as the file itself."""
