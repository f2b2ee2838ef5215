"""Devices, and how much work each takes at once."""

import torch

from nnopt.problem.checks import check_option

# The most tensor elements that one call to the model, or one chunk of a batch, may produce.
PIECE = {"cpu": 2**24, "cuda": 2**29}
# Elements that are worked on in one go: what fits in a processor's cache, or what keeps a GPU busy.
BLOCK = {"cpu": 2**18, "cuda": 2**27}


def as_device(device: str | torch.device) -> torch.device:
    """As tensors report it, so that "cuda" becomes the current GPU and devices can be compared."""
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be 'cpu' or 'cuda', got {device!r}") from None
    check_option(device.type, "device", ["cpu", "cuda"])
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is '{device}', but PyTorch finds no such CUDA GPU; use device='cpu'")
    return torch.empty(0, device=device).device
