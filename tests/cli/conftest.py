import io
import sys
from types import SimpleNamespace

import pytest
import torch
from tiny_models import character_tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

from packweight.cli import main

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command line in this process."""

    def run(*arguments, stdin=b"", errors="strict"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8", errors, newline="\n"))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err)

    return run


@pytest.fixture
def refusal(run):
    """The one line with which the command line refuses some arguments."""

    def refusal(*arguments, **options):
        result = run(*arguments, **options)
        assert (result.status, result.out) == (1, "")
        assert result.err.count("error: ") == 1
        return result.err.splitlines()[-1]

    return refusal


def _save_tiny_model(folder, seed):
    """A dense Llama whose tokens are the printable ASCII characters, so any reply encodes back to its own tokens."""
    tokenizer = character_tokenizer(chat_template=TEMPLATE)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=96,
        max_position_embeddings=128,
        initializer_range=0.15,
        bos_token_id=None,
        eos_token_id=None,
        **sizes,
    )
    torch.manual_seed(seed)
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return SimpleNamespace(path=folder, model=model, tokenizer=tokenizer)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return _save_tiny_model(tmp_path_factory.mktemp("tiny"), seed=0)


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    return _save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)
