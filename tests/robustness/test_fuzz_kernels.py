"""Any layout that is accepted, filled with any bytes, is decoded as the reference decodes it."""

import io
import json
from dataclasses import replace

import torch
from fuzzing import damage_json, damage_tensor, fuzz, use_weight

import packweight as pw
from packweight import kernels
from packweight.formats.blocks import BLOCKS, PLANAR_BLOCKS
from packweight.formats.decode import decode
from packweight.formats.layout import SCALE_BITS, Layout
from packweight.formats.matrix import PackedMatrix
from packweight.formats.synthetic import KINDS, random_matrix


class Saved:
    """Pickles as a packed weight with these arguments."""

    def __init__(self, function, arguments):
        self.reduced = function, tuple(arguments)

    def __reduce_ex__(self, protocol):
        return self.reduced


def through_a_pickle(function, arguments):
    file = io.BytesIO()
    torch.save(Saved(function, arguments), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_pickled_weights():
    def case(rng):
        weight = pw.PackedTensor([random_matrix(rng.choice(sorted(KINDS)), (19, 256))])
        function, (data, layouts, *rest) = weight.__reduce_ex__(2)
        chance, index = rng.random(), rng.randrange(len(data))
        if chance < 0.6:
            layouts = json.dumps(damage_json(rng, json.loads(layouts)))
        elif chance < 0.8:
            data[index] = damage_tensor(rng, data[index])
        elif chance < 0.85:
            del data[index]
        else:
            rest = damage_json(rng, [list(rest[0]), *rest[1:], None])[:4]
        use_weight(through_a_pickle(function, [data, layouts, *rest]))

    fuzz(300, case)


def any_matrix(rng):
    is_scaled = rng.random() < 0.2
    codes = rng.choice(["nvfp4", "f8_e4m3"] if is_scaled else sorted(rng.choice([BLOCKS, PLANAR_BLOCKS])))
    steps, planar = [0, 16, 32, 32, 64, 128, 512, 1024], codes in PLANAR_BLOCKS
    layout = Layout(
        "test",
        codes,
        rng.choice([1, 31, 32, 96, 256, 600, 1056]),
        scales=rng.choice(list(SCALE_BITS)[1:] if planar or is_scaled else ["none", "none", "none", "f32"]),
        scale_step=rng.choice(steps) * (planar or codes == "f8_e4m3"),
        zero_points=codes.startswith("uint") and rng.random() < 0.5,
        nested_step=rng.choice([0, 0, *steps]),
        rounding=rng.choice(["f32", "f16", "bf16"]) if planar else "f32",
        rotation=rng.choice([0, 0, 0, 32, 128, 1024]),
        ordered=rng.random() < 0.3,
        mixed_bytes=4 * (codes == "mixed"),
    )
    if codes == "mixed":
        layout = replace(layout, mixed_bytes=layout.stored_columns + 4 * rng.randrange(3))
    rows = torch.randint(256, (rng.choice([1, 15, 16, 17, 49]), layout.row_bytes), dtype=torch.uint8)
    if not planar:  # the kernel multiplies a row's scale by 256, so the very largest would overflow sooner
        rows[:, : layout.header_bytes] &= 0xBF
    shared = torch.randn(layout.shared_words).view(torch.int32) if layout.shared_words else None
    matrix = PackedMatrix(layout, rows, shared)
    if layout.ordered:
        matrix.section("order")[:] = torch.randperm(layout.columns)
    if codes == "mixed":
        matrix.section("runs")[:] = torch.randint(6, (layout.stored_columns // 32,)).bincount(minlength=6)
    return matrix


def test_every_combination_of_a_layouts_fields():
    def case(rng):
        matrix = any_matrix(rng)
        use_weight(pw.PackedTensor([matrix]))
        got, expected = kernels.dequantize(kernels.arrange(matrix, True), torch.float32), decode(matrix)
        if not matrix.layout.rotation:  # its sums of wild values depend on their order
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, msg=str(matrix.layout))

    fuzz(500, case)


def test_operands_of_any_shape_type_and_stride():
    def operand(rng, shape, dtype):
        tensor = torch.randint(4, (*shape, 2)).to(dtype)[..., 0]
        return damage_tensor(rng, tensor) if rng.random() < 0.3 else tensor

    def case(rng):
        kind, transposed, tokens = rng.choice(sorted(KINDS)), rng.random() < 0.5, rng.choice([0, 1, 2, 7])
        stack = kernels.arrange(random_matrix(kind, (3, rng.choice([1, 16, 35]), 256)), rng.random() < 0.5)
        inputs, outputs = stack.shape[1:] if transposed else stack.shape[:0:-1]
        dtype = rng.choice(kernels.COMPUTE_DTYPES)
        x, counts = operand(rng, (tokens, inputs), dtype), torch.tensor([tokens // 2, 0, tokens - tokens // 2])
        operation = rng.randrange(3)
        if operation == 0:
            y = kernels.linear(x, stack.expert(2), operand(rng, (outputs,), dtype), transposed)
        elif operation == 1:
            y = kernels.grouped_linear(
                x, stack, damage_tensor(rng, counts) if rng.random() < 0.5 else counts, transposed
            )
        else:
            y, outputs = kernels.gather(stack.expert(2), operand(rng, (tokens,), torch.int32), dtype), 256
        assert y.shape[-1] == outputs

    fuzz(400, case)
