"""Choosing a device, and checking its arithmetic."""

import torch
from torch import Tensor

from mechstat.core.errors import MechstatError, require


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


def kind_of(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "accelerator"


def has_bf16(device: torch.device) -> bool:
    """Whether it has instructions for bf16 products. Emulated ones are slower than float32."""
    if device.type == "cpu":
        # These are private, but older versions of torch have no other way to ask.
        checks = (getattr(torch.cpu, name, None) for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"))
        return any(check() for check in checks if check)
    return device.type == "cuda"


def on_device(values: Tensor, like: Tensor) -> Tensor:
    """Beside another tensor, with floats in its precision: some devices have no float64."""
    return values.to(like) if values.is_floating_point() else values.to(like.device)


def check_full_precision(device: str | torch.device) -> None:
    """Try a product, since many settings can shorten one and they differ between versions of torch."""
    # Large enough for a GPU's matrix units, and with more bits than TF32 or half precision keeps.
    exact = torch.full((128, 128), 1 + 2**-20, dtype=torch.float32, device=device)
    product = exact @ torch.eye(len(exact), dtype=torch.float32, device=device)
    require(
        torch.equal(product.float(), exact),
        f"Matrix products on {device} are set to less than float32 precision, and their rounding would pass for an "
        'effect. Leave torch.autocast, and turn TF32 off with torch.set_float32_matmul_precision("highest").',
    )
