"""AWQ's layers: 4-bit codes and zero points, eight outputs to a word, and scales, all transposed."""

import re
from typing import TYPE_CHECKING

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.scales import FLOATS, grid, matrix_shape, read_scales
from packweight.checkpoints.folder.settings import choice, size_setting
from packweight.formats.layout import step_of_groups

if TYPE_CHECKING:
    from torch import Tensor

    from packweight.tensor import PackedTensor

_BITS = 4


class Awq(Scheme):
    name, title, methods, needs_config = "awq", "AWQ", ("awq",), True
    marker, fields = "qweight", ("qweight", "qzeros", "scales")
    # Among them are the scales by which AutoAWQ divides the GELU of Falcon and MPT.
    strays = re.compile(r"(.*\.)?(qzeros|scales|g_idx)")
    is_out_by_in = True

    def check_settings(self) -> None:
        settings = {
            "bits": self.settings.get("w_bit"),
            "group_size": self.settings.get("q_group_size"),
            **self.settings,
        }
        for key in ("version", "format", "checkpoint_format"):
            choice(settings, key, ("gemm",), "gemm")
        choice(settings, "bits", (_BITS,))
        choice(settings, "zero_point", (True,), True)
        choice(settings, "pack_dtype", ("int32",), "int32")
        if settings.get("backend") == "llm-awq":  # it has a packing of its own
            choice(settings, "backend", ("autoawq",))
        self._size = size_setting("group_size", settings["group_size"])

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        columns, words = matrix_shape(layer.field("qweight", ["i32"], [None, None]).shape)
        outputs, groups = grid((8 * words, columns), (1, self._size))
        layer.field("scales", FLOATS, [groups, outputs])
        layer.field("qzeros", ["i32"], [groups, words])
        step_of_groups(self._size or columns, columns, smallest=16)
        return self.name, (outputs, columns)

    def read(self, layer: StoredLayer) -> "PackedTensor":
        from packweight.formats import bit_strings
        from packweight.formats.integer.groups import Groups, to_matrix
        from packweight.tensor import PackedTensor

        codes, zero_points = (_unpack(layer.fields[field].read()) for field in ("qweight", "qzeros"))
        scales, words = read_scales(layer.fields["scales"]).T, bit_strings.pack(codes, _BITS)
        groups = Groups(_BITS, len(codes), self._size or len(codes), words, scales, zero_points.T)
        return PackedTensor([to_matrix(self.name, groups)], dtype=scales.dtype)


def _unpack(words: "Tensor") -> "Tensor":
    """uint8 [rows, 8 * words]. A word's nibbles, lowest first, are those of outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    import torch

    from packweight.formats.nibbles import pieces

    result = words.new_empty(words.shape, dtype=torch.int64)
    for piece in pieces(len(words), 8 * words.shape[1], words.device):
        # Shifted by i nibbles, the halves of a word end in outputs 2i and 2i + 1, which then become neighbouring bytes.
        pairs = [words[piece] >> 4 * i & 0x000F000F for i in range(4)]
        result[piece] = sum(((pair | pair >> 8) & 0xFFFF).long() << 16 * i for i, pair in enumerate(pairs))
    return result.view(torch.uint8)
