"""Large products of float32 matrices on a CPU, by the faster of the two libraries that torch ships with."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

# Below these, setting oneDNN up costs more than it saves.
_FEWEST_ROWS, _FEWEST_MULTIPLICATIONS = 512, 2**22
_HAS_WIDE_KERNELS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Older versions of torch don't name the processor.
_IS_INTELS = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_CONVOLVES_FASTER = _HAS_WIDE_KERNELS and not _IS_INTELS


def affine(
    x: Float[Tensor, "... narrow"], W: Float[Tensor, "narrow wide"], b: Float[Tensor, " wide"] | None = None
) -> Float[Tensor, "... wide"]:
    """x @ W + b, in full precision.

    Torch multiplies matrices by MKL, which leaves AVX-512 unused on AMD's processors, and convolves by oneDNN, which
    doesn't. So the product is written as a convolution with a kernel of one element, and is then twice as fast there.
    On Intel's, MKL is the faster.
    """
    if not _is_worth_it(x, W):
        return F.linear(x, W.T, b)
    image = x.reshape(1, -1, 1, len(W)).permute(0, 3, 1, 2)
    # A dilation means nothing to such a kernel, but without one a single thread would go back to MKL.
    convolved = F.conv2d(image, W.T[..., None, None], b, dilation=2)
    return convolved.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _is_worth_it(x: Tensor, W: Tensor) -> bool:
    if not (_CONVOLVES_FASTER and x.is_cpu and x.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
        return False
    n_rows = x.shape[:-1].numel()
    return n_rows >= _FEWEST_ROWS and n_rows * W.numel() >= _FEWEST_MULTIPLICATIONS
