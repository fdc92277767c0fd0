"""ft's command line with the decoder compiled as one unit: the alternative to compiling each block."""

from unittest.mock import patch

import torch

import ft_memory
from ft_cli.main import main as run_command_line
from ft_models.decoder import Decoder


def main() -> None:
    torch._dynamo.config.specialize_float = True  # The RoPE tables take sizes from floats of the config.
    compiled = torch.compile(Decoder.forward, dynamic=True)
    with patch.object(Decoder, "forward", compiled), patch.object(ft_memory, "compile_blocks") as per_block:
        try:
            run_command_line()
        except SystemExit as stop:
            if stop.code:
                raise
    if not per_block.called:
        raise SystemExit("ft did not call ft_memory.compile_blocks, so it may have compiled the blocks too.")


if __name__ == "__main__":
    main()
