"""Choosing a device."""

import torch

from mechstat.core.errors import MechstatError


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, once shown to work, or CUDA if present."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise MechstatError(f"The device {str(name)!r} can't be used: {reason}. Try 'cpu'.") from None
    return torch.device(name)
