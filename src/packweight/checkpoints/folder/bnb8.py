"""bitsandbytes' 8-bit layers, LLM.int8(): an int8 weight, and `SCB`, the largest magnitude of each row."""

from typing import TYPE_CHECKING

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.scales import FLOATS, matrix_shape, read_scales
from packweight.checkpoints.folder.settings import unsupported
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from packweight.tensor import PackedTensor

_TILINGS = {1: "col32", 2: "col_turing", 3: "col_ampere"}


class Bitsandbytes8(Scheme):
    name, title, methods = "llm_int8", "8-bit bitsandbytes", ("bitsandbytes", "bitsandbytes_8bit")
    marker, fields = "SCB", ("weight", "SCB", "weight_format")
    is_out_by_in = True

    def is_stray(self, key: str, dtype: str) -> bool:
        return bool(self.settings.get("load_in_8bit")) and dtype == "i8" and key.endswith(".weight")

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        shape = matrix_shape(layer.field("weight", ["i8"], [None, None]).shape)
        layer.field("SCB", FLOATS, shape[:1])
        if "weight_format" in layer.fields and any(code := layer.field("weight_format", ["u8"], []).raw()):
            if code[0] not in _TILINGS:
                raise PackweightError(f"its weight_format cannot be {code[0]}; the checkpoint is damaged")
            raise unsupported(f"the tiling {_TILINGS[code[0]]}", "plain rows")
        return self.name, shape

    def read(self, layer: StoredLayer) -> "PackedTensor":
        from packweight.formats.integer.groups import Groups, to_matrix, words_of_bytes
        from packweight.tensor import PackedTensor

        codes, scales = layer.fields["weight"].read(), read_scales(layer.fields["SCB"]).float()[:, None] / 127
        columns = codes.shape[1]
        return PackedTensor([to_matrix(self.name, Groups(8, columns, columns, words_of_bytes(codes), scales))])
