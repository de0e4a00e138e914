"""Run pytest with PyPI's torchvision, which video processors need: python -m tests.with_torchvision ARGUMENTS

Its compiled operators do not load beside torch's CPU build, and importing it then fails on two of them. The processors
use none, so those two are declared here.
"""

import sys
from pathlib import Path

import pytest
import torch

if __name__ == "__main__":
    sys.path.append(str(Path(sys.prefix, "torchvision")))  # where `make test-slow` puts it
    if torch.__version__.endswith("+cpu"):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    import torchvision  # noqa: F401  # fails here, where the tests would be skipped

    sys.exit(pytest.main(sys.argv[1:]))
