"""NEON under qemu, AVX-512 and AVX-VNNI through SIMDe, which this CPU may not have, and AVX2 under the sanitizers."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import FAST_TOLERANCE, relative_error

from packweight.formats.decode import decode
from packweight.formats.gguf.grids import grid
from packweight.formats.layout import SCALE_BITS
from packweight.formats.synthetic import KINDS, random_matrix
from packweight.kernels import cpu

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "csrc"
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]

# The instruction set, the compiler and its flags, what runs the program, and what has to be installed.
TARGETS = {
    "neon": (
        "neon",
        ["aarch64-linux-gnu-g++", "-O1", "-march=armv8.2-a+dotprod", "-static"],
        ["qemu-aarch64", "-cpu", "max"],
        "g++-aarch64-linux-gnu and qemu-user",
    ),
    "avx512": ("avx512", ["g++", "-O0", *_AVX2, f"-I{HERE / 'simde_avx512'}"], [], "libsimde-dev"),
    "avxvnni": ("avxvnni", ["g++", "-O0", *_AVX2, "-include", HERE / "simde_avxvnni.h"], [], "libsimde-dev"),
    "sanitized": ("avx2", ["g++", "-O0", *_AVX2, "-fsanitize=address,undefined", "-fno-sanitize-recover"], [], "g++"),
}


def build(target, program):
    isa, compiler, runner, packages = TARGETS[target]
    if platform.system() != "Linux" or "avx2" not in cpu.native.paths():
        pytest.skip("the emulators are set up for Linux with AVX2")
    simde = not target.startswith("avx") or Path("/usr/include/simde").exists()
    if not (simde and all(map(shutil.which, compiler[:1] + runner[:1]))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"install {packages}")
    names = ("isa", "layer_isa", "dense", "dequantize", "plan", "products", "tables", "tiling")
    files = [SOURCES / f"{name}.cpp" for name in names]
    flags = ["-std=c++20", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi", f"-I{SOURCES}", f"-DPW_ISA={isa}"]
    subprocess.run([*compiler, *flags, *files, HERE / "driver.cpp", "-o", program], check=True)
    return [*runner, program]


class Script:
    """Commands for driver.cpp, and what each output should be."""

    def __init__(self):
        self.bytes, self.expected = b"", []

    def send(self, *items):
        for item in items:
            if isinstance(item, torch.Tensor):
                self.bytes += f"{item.numel()}\n".encode() + item.contiguous().numpy().tobytes()
            else:
                self.bytes += f" {item} ".encode()

    def expect(self, label, value, tolerance):
        self.expected.append((label, value, tolerance))


def add_matrix(script, kind):
    matrix = random_matrix(kind, (37, 768))
    layout, weight = matrix.layout, decode(matrix)
    shifts = [step.bit_length() - 1 if step else 30 for step in (layout.scale_step, layout.nested_step)]
    sections = [
        layout.sections.get(name, slice(-1, 0)).start for name in ("table", "nested_map", "step_units", "runs", "order")
    ]
    script.send("matrix", layout.codes, layout.columns, layout.stored_columns, layout.header_bytes, layout.row_bytes)
    script.send(layout.block.size, layout.block.odd_offset, list(SCALE_BITS).index(layout.scales), *shifts)
    script.send(layout.factor_count, layout.scale_bytes // 4 if layout.zero_points else -1)
    script.send(["f32", "f16", "bf16"].index(layout.rounding), layout.rotation, *sections)
    script.send(layout.shared_words, matrix.rows, torch.empty(0) if matrix.shared is None else matrix.shared)
    script.expect(f"{kind} decoded", weight, 1e-6 if layout.rotation else 0)
    products = [("fast", 1), ("fast", 15), ("exact", 1), ("exact", 23), ("transposed", 5)]
    script.send(len(products))
    for mode, tokens in products:
        other = weight if mode == "transposed" else weight.T
        x = torch.randn(tokens, len(other))
        script.send(mode, x)
        script.expect(
            f"{kind} {mode} {tokens}", x.double() @ other.double(), FAST_TOLERANCE if mode == "fast" else 1e-5
        )


def add_layer_parts(script):
    for queries, size in [(1, 64), (3, 176), (13, 64), (1, 20)]:
        q, (keys, values) = torch.randn(queries, size), torch.randn(2, 101, size).half()
        script.send("attention", size, q, keys.float(), values.float())
        mask = torch.ones(101, 101, dtype=torch.bool).tril()[-queries:]
        script.expect(
            f"attention {queries}", F.scaled_dot_product_attention(q, keys.float(), values.float(), mask), 1e-5
        )
    a, b = 5 * torch.randn(2, 96)
    script.send("silu", a, b, "norm", a[:90], b[:90], "softmax", a[:90], b[:1].abs())
    script.expect("silu", F.silu(a) * b, 1e-6)
    script.expect("norm", F.rms_norm(a[:90], [90], b[:90], 0), 1e-6)
    script.expect("softmax", (a[:90] * b[0].abs()).softmax(0), 1e-6)
    for tokens in (1, 9):
        weight, x = torch.randn(37, 70), torch.randn(tokens, 70)
        script.send("dense", 70, weight, x)
        script.expect(f"dense {tokens}", x @ weight.T, 1e-5)
    weights, bias, x = torch.randn(4, 37), torch.randn(37), torch.randn(9, 37)
    script.send("convolution", weights, bias, x)
    script.expect("convolution", F.conv1d(F.pad(x.T, (3, 0)), weights.T[:, None], bias, groups=37).T, 1e-6)


def add_recurrence(script, columns, delta_rule):
    rows, state, expected = torch.rand(7, 2 * 12 + columns + 2) / 2, torch.zeros(12, columns), []
    for query, key, values, decay, rate in (row.split([12, 12, columns, 1, 1]) for row in rows):
        state = decay * state
        state = state + key[:, None] * rate * (values - delta_rule * key @ state)
        expected.append(query @ state)
    script.send("recurrence", 12, columns, delta_rule, rows)
    script.expect(f"recurrence {delta_rule}", torch.stack(expected), 1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_against_the_reference(target, tmp_path):
    command, script = build(target, tmp_path / "driver"), Script()
    for kind in KINDS:
        if kind.startswith(("iq1", "iq2", "iq3")):
            script.send("grid", kind, grid(kind.replace("iq1_m", "iq1_s")))
        add_matrix(script, kind)
    add_layer_parts(script)
    add_recurrence(script, columns=32, delta_rule=1)
    add_recurrence(script, columns=21, delta_rule=0)
    output = subprocess.run(command, input=script.bytes, stdout=subprocess.PIPE, check=True).stdout
    results = torch.frombuffer(bytearray(output), dtype=torch.float32).split(
        [value.numel() for _, value, _ in script.expected]
    )
    for got, (label, value, tolerance) in zip(results, script.expected, strict=True):
        assert relative_error(got.view(value.shape), value) <= tolerance, label
