"""Tiling, bit planes and the change of basis, against their documented formulas."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from packweight.formats import basis, planar
from packweight.formats.decode import decode
from packweight.formats.synthetic import KINDS, random_matrix
from packweight.formats.tiling import arrange


def row_fields(layout):
    """(offset, width) of each field of a row."""
    yield from ((offset, 4) for offset in range(0, layout.header_bytes, 4))
    _, size, odd_offset = layout.block
    for start in range(layout.header_bytes, layout.row_bytes, size):
        offset = 0
        while offset < size:
            width = size % 4 if size % 4 and offset == odd_offset else 4
            yield start + offset, width
            offset += width


@pytest.mark.parametrize("kind", KINDS)
def test_tiling_follows_the_address_formula_and_is_lossless(kind):
    plain = random_matrix(kind, (2, 35, 500))
    tiled = arrange(plain, tiled=True)
    address = torch.empty(16, plain.layout.row_bytes, dtype=torch.long)
    for offset, width in row_fields(plain.layout):
        address[:, offset : offset + width] = 16 * offset + torch.arange(16 * width).view(16, width)
    tiles = tiled.rows[:, :32].reshape(2, 2, -1)
    assert torch.equal(tiles[..., address].flatten(1, 2), plain.rows[:, :32])
    assert torch.equal(tiled.rows[:, 32:], plain.rows[:, 32:])
    assert torch.equal(arrange(tiled, tiled=False).rows, plain.rows)
    assert torch.equal(decode(tiled.expert(1)), decode(plain.expert(1)))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_codes_lie_in_their_planes(bits):
    codes = torch.randint(2**bits, (3, 64), dtype=torch.uint8)
    expected = []
    for block in codes.view(-1, 32).tolist():
        for width in (width for width in (8, 4, 2, 1) if bits & width):
            plane = [0] * 4 * width
            for place, code in enumerate(block):
                plane[place % (4 * width)] |= code % 2**width << width * (place // (4 * width))
            expected += plane
            block = [code >> width for code in block]
    packed = planar.pack_codes(codes, bits)
    assert packed.flatten().tolist() == expected
    assert torch.equal(planar.unpack_codes(packed, bits), codes)


@pytest.mark.parametrize("size", [32, 64, 128, 512])
def test_rotation_is_the_normalised_sylvester_matrix(size):
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)])
    x = torch.randn(3, 2, size)
    torch.testing.assert_close(basis.rotate(x.flatten(1), size), (x @ hadamard / size**0.5).flatten(1))


@given(kind=st.sampled_from(["exl2", "higgs4_p2", "int4"]), columns=st.integers(1, 300))
def test_from_stored_is_the_transpose_of_ordering_padding_and_rotating_an_input(kind, columns):
    matrix = random_matrix(kind, (1, columns))
    layout, inputs = matrix.layout, torch.eye(columns)
    inputs = F.pad(
        inputs[:, matrix.section("order")] if layout.ordered else inputs, (0, layout.stored_columns - columns)
    )
    inputs = basis.rotate(inputs, layout.rotation or 1)
    torch.testing.assert_close(basis.from_stored(torch.eye(layout.stored_columns), matrix), inputs.T)
    torch.testing.assert_close(basis.from_stored(inputs, matrix), torch.eye(columns))
