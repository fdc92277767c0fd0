"""A workaround for torch.compile."""

import torch
from torch import Tensor


def safe_output(result: Tensor) -> Tensor:
    """Pass an autograd function's result through this if it was changed in place.

    torch 2.11 would compile a zero gradient for it. The copy costs nothing, as the compiler fuses it away.
    """
    return result.clone() if torch.compiler.is_compiling() else result
