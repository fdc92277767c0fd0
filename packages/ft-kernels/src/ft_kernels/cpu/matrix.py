"""Describing a tensor, or a weight that is stored in several, to the C code."""

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_NF4, _NF4_BLOCK = 3, 64
_FIELDS = struct.Struct("8q")
ABSENT = bytes(_FIELDS.size)


class Matrix(NamedTuple):
    """The fields of `matrix` in matrix.h, and the tensors that must live while they are used."""

    data: int
    rows: int
    columns: int
    row_bytes: int
    format: int
    transposed: bool
    block_codes: int
    row_scales: int
    tensors: object

    @property
    def T(self) -> "Matrix":
        return Matrix._make((*self[:5], not self.transposed, *self[6:]))

    @property
    def shape(self) -> tuple[int, int]:
        """After any transposing."""
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def fields(self) -> bytes:
        return _FIELDS.pack(*self[:8])

    def split(self, widths: Sequence[int]) -> list["Matrix"]:
        """Runs of an fp32 matrix's columns."""
        if sum(widths) != self.columns:
            raise ValueError(f"A matrix of {self.columns} columns cannot be split into {list(widths)}.")
        starts = itertools.accumulate(widths, initial=0)
        return [
            Matrix._make((self.data + 4 * start, self.rows, width, *self[3:]))
            for start, width in zip(starts, widths, strict=False)
        ]


def matrix(tensor: Tensor) -> Matrix:
    """Copies it only if its rows are not dense."""
    tensor = tensor if tensor.stride(1) == 1 else tensor.contiguous()
    (rows, columns), row_step, dtype = tensor.shape, tensor.stride(0), tensor.dtype
    return Matrix(
        tensor.data_ptr(), rows, columns, row_step * dtype.itemsize, _FORMATS[dtype], False, 0, 0, tensor
    )


def is_plain(tensor: Tensor) -> bool:
    return tensor.dtype in _FORMATS and tensor.ndim == 2


def stored_weight(parts: Sequence[Tensor], columns: int) -> Matrix | None:
    """Of a plain weight, or of NF4's codes, block codes and row scales. None for another format or width."""
    if len(parts) == 1:
        return matrix(parts[0]) if is_plain(parts[0]) else None
    rows, blocks = parts[0].shape[0], -(columns // -_NF4_BLOCK)
    row_bytes = blocks * _NF4_BLOCK // 2
    nf4 = [(torch.uint8, (rows, row_bytes)), (torch.uint8, (rows, blocks)), (torch.bfloat16, (rows, 1))]
    if [(part.dtype, part.shape) for part in parts] != nf4:
        return None
    codes, *scales = dense = [part.contiguous() for part in parts]
    return Matrix._make(
        (codes.data_ptr(), rows, columns, row_bytes, _NF4, False, *map(Tensor.data_ptr, scales), dense)
    )
