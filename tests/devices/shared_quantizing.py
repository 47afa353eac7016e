"""`packweight quantize` on two ranks."""

import contextlib
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from devices.checks import WIDE, check, saved
from folders import file_bytes
from tiny_models import tiny_model


def command(*arguments):
    """The exit status and the messages of a command."""
    from packweight.cli import main

    with contextlib.redirect_stderr(io.StringIO()) as messages, pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    dist.barrier()
    return ending.value.code, messages.getvalue()


@check(*(("llama", format) for format in ("q4_k_m", "nf4", "higgs4", "exl2", "bf16")), ("mixtral", "nf4"), ("", "int4"))
def quantize_writes_the_same_bytes(model_type, format):
    from packweight.quantizer import ranks
    from packweight.quantizer.convert import quantize_checkpoint

    def make():
        return tiny_model(model_type, **WIDE) if model_type else {f"{i}.weight": torch.randn(64, 64) for i in range(30)}

    source, suffix = saved(f"dense-{model_type}", make), ".gguf" * format.startswith("q")
    shared, alone = (source.with_name(f"{name}-{model_type}-{format}{suffix}") for name in ("shared", "alone"))
    with mock.patch.object(ranks._Team, "send", autospec=True, side_effect=ranks._Team.send) as send:
        assert command("quantize", source, shared, "--format", format)[0] == 0
    if dist.get_rank():
        assert send.call_count >= (2 if format != "bf16" else 0)
    else:
        assert file_bytes(shared) == file_bytes(quantize_checkpoint(source, alone, format))


@check()
def quantize_fails_with_one_message():
    # The first rank fails while the second has more to send, and then the second fails in a tensor of its own.
    for odd in (0, 1):
        state = {f"{i:02}.weight": torch.randn(64, 64) / (i != odd) for i in range(40)}
        source = saved(f"odd-{odd}", state.copy)
        status, messages = command("quantize", source, source.with_name("refused"), "--format", "int4")
        assert (status, messages) == (0, "") if dist.get_rank() else status == 1 and f"'0{odd}.weight'" in messages
    source = saved("dense-llama", lambda: tiny_model("llama", **WIDE))
    status, messages = command("quantize", source, source.with_name("refused"), "--format", "exl2", "--bits", 4)
    assert (status, messages) == (0, "") if dist.get_rank() else status == 1 and "torchrun cannot share" in messages
    assert not list(source.parent.glob("*refused*"))
