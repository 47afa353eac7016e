"""Compiles the GPU executor's own kernels, with real models' sizes, which needs no GPU.

PACKWEIGHT_ALL_KERNELS=1 compiles each model for each target.
"""

import itertools
import os
import re
from contextlib import suppress

import pytest
import torch
from engine_models import WITHOUT_HEAD, packed_model
from peft import LoraConfig, get_peft_model
from triton_support import (
    SHARED_MEMORY,
    check_resources,
    check_wgmma_operands,
    compiling_for,
    count,
    dump,
    longest_loop,
)

from packweight.architectures.families import FAMILIES
from packweight.engine.executor import LanguageModel
from packweight.models.fused.describe import describe, describe_ends

triton = pytest.importorskip("triton")

from packweight.engine.gpu import GpuExecutor, ends, products  # noqa: E402

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings("ignore")]

_ROUTER = {"num_experts": 128, "num_experts_per_tok": 8}
MODELS = {
    "llama": {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    | {"num_hidden_layers": 1},
    "qwen3_5_moe_text": {"hidden_size": 256, "num_attention_heads": 16, "head_dim": 256, **_ROUTER}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
    | {"linear_num_value_heads": 32},
    "deepseek_v3": {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
    | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8},
    "gemma4_text": {"num_attention_heads": 8, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512},
    "gpt_oss": {"hidden_size": 2880, "num_attention_heads": 16, "head_dim": 64, "sliding_window": 128},
    "granitemoehybrid": {"hidden_size": 128, "mamba_d_state": 128, "head_dim": 32},
    "gemma2": {"num_attention_heads": 8, "head_dim": 96, "sliding_window": 4096},
}
# Every kernel, and attention on each target.
COVERING = [
    ("llama", 90),
    ("qwen3_5_moe_text", 89),
    ("deepseek_v3", 86),
    ("gpt_oss", 120),
    ("gemma2", 80),
]
CASES = list(itertools.product(MODELS, SHARED_MEMORY)) if os.environ.get("PACKWEIGHT_ALL_KERNELS") else COVERING


@pytest.fixture(autouse=True)
def without_packed_products(monkeypatch):
    """They have their own tests."""
    monkeypatch.setattr(products.backend, "project", lambda *_: None)
    monkeypatch.setattr(ends.backend, "gather", lambda table, ids, dtype: torch.zeros(len(ids), table.shape[1]))


def launched(model, capability, prompt):
    """The kernels of a prompt's step, and those of a decode step after it."""
    executor = GpuExecutor(describe(model.model), model.dtype)
    engine, sequence = LanguageModel(executor, describe_ends(model, model.model, 0)), executor.sequence()
    for tokens in (prompt, 1):
        with compiling_for(capability) as kernels:
            engine.logits([sequence], [[3] * tokens], [[0] * tokens])
        yield set(kernels)


def compiled(family, capability):
    model = packed_model(family, "f16", **MODELS[family]).bfloat16()
    if family == "llama":
        get_peft_model(model, LoraConfig(r=128, target_modules=["q_proj", "v_proj"])).bfloat16().eval()
    return launched(model, capability, 2048)


@pytest.mark.parametrize(("family", "capability"), CASES)
def test_no_register_spills_and_attention_uses_tensor_cores(family, capability):
    for kernel in itertools.chain(*compiled(family, capability)):
        check_resources(kernel)
        if kernel.name in ("_attend", "_dense"):
            assert re.search("HG?MMA", dump(kernel, "-sass"))
            check_wgmma_operands(kernel)


def test_the_cache_is_read_in_wide_loads():
    """Its addresses come from a table, so the compiler has to be told that they are aligned."""
    for kernels in compiled("llama", 90):
        (loop,) = (longest_loop(kernel) for kernel in kernels if kernel.name == "_attend")
        assert count(loop, r"LDGSTS.*128") >= 16
        assert not count(loop, r"LDG.*16")


def test_the_compiler_accepts_every_family(monkeypatch):
    """The interpreter allows any Python. This stops after the compiler's front end, which is quick."""
    verified, make_ir, compile = {}, triton.compiler.ASTSource.make_ir, triton.JITFunction._do_compile

    def verify_and_stop(source, *arguments):
        if source.hash() not in verified:
            verified[source.hash()] = make_ir(source, *arguments).verify()
        raise StopIteration

    def front_end(*arguments):
        with suppress(StopIteration):
            compile(*arguments)

    monkeypatch.setattr(triton.compiler.ASTSource, "make_ir", verify_and_stop)
    monkeypatch.setattr(triton.JITFunction, "_do_compile", front_end)
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    for family in FAMILIES.keys() - WITHOUT_HEAD.keys():
        assert all(launched(packed_model(family), 89, 3))
    assert len(verified) > 50 and all(verified.values())
