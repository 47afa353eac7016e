import pytest
import torch
from safetensors.torch import load_file
from support import DATA

from packweight.formats.blocks import GGUF_BLOCKS
from packweight.formats.decode import decode
from packweight.formats.gguf import decode_blocks
from packweight.formats.gguf.grids import GRID_NAMES, grid
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix


@pytest.mark.parametrize("file", ["types", "types_random"])
@pytest.mark.parametrize("name", [*GGUF_BLOCKS, "f8_e4m3"])
def test_every_type_decodes_to_the_bits_of_libggml(name, file):
    golden = load_file(DATA / "gguf" / f"{file}.safetensors")
    expected = golden[f"{name.upper()}.expected"]
    got = decode(PackedMatrix(Layout(name, name, expected.shape[1]), golden[f"{name.upper()}.blocks"]))
    assert torch.equal(got.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("name", GGUF_BLOCKS)
def test_blocks_may_be_unaligned_single_or_absent(name):
    block = GGUF_BLOCKS[name]
    blocks = torch.randint(64, (1 + 3 * block.size,), dtype=torch.uint8)[1:].view(3, -1)
    expected = decode_blocks(name, blocks.clone())
    assert expected.dtype == torch.float32
    for count in (0, 1, 3):
        assert torch.equal(decode_blocks(name, blocks[:count]), expected[:count])


def test_grids():
    shapes = [tuple(grid(name).shape) for name in GRID_NAMES]
    assert shapes == [(2048, 8), (256, 8), (512, 8), (1024, 8), (256, 4), (512, 4)]
    assert grid("iq1_s").unique().tolist() == [-1, 0, 1]
