"""One file for each family of backbone: its input layout, and how its layers are called."""
