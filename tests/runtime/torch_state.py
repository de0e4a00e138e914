"""Torch's global switches. As a script, it prints them before and after importing every module of avdialog."""

import importlib
import json
import pkgutil

import torch
import torch.nn.functional as F


def torch_state():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        dropped = F.dropout(torch.ones(32)).tolist()  # the CPU speed-ups draw otherwise
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "only warns": torch.is_deterministic_algorithms_warn_only_enabled(),
        "default type": str(torch.get_default_dtype()),
        "threads": torch.get_num_threads(),
        "gradients": torch.is_grad_enabled(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "precision of products": torch.get_float32_matmul_precision(),
        "oneDNN": torch.backends.mkldnn.enabled,
        "cuDNN's benchmark": torch.backends.cudnn.benchmark,
        "cuDNN's attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "dropout": dropped,
    }


if __name__ == "__main__":
    before = torch_state()
    package = importlib.import_module("avdialog")
    for module in pkgutil.walk_packages(package.__path__, "avdialog."):
        if module.name != "avdialog.__main__":
            importlib.import_module(module.name)
    print(json.dumps([before, torch_state()]))
