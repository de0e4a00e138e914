"""MST-MIXER, and the pretrained backbones that carry it."""
