"""libllama's own tokenizer, and the source of llama.cpp that `make test-peers` unpacks."""

import os
import sys
from pathlib import Path

import pytest

LLAMA_CPP_SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE") or Path(sys.prefix) / "peers" / "vendor" / "llama.cpp")
needs_llama_cpp_source = pytest.mark.skipif(not LLAMA_CPP_SOURCE.is_dir(), reason="make test-peers unpacks the source")


def ids_in_llama_cpp(file, texts):
    llama_cpp = pytest.importorskip("llama_cpp")
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    model = llama_cpp._internals.LlamaModel(path_model=str(file), params=options, verbose=False)
    results = []
    for text in map(str.encode, texts):
        ids = (llama_cpp.llama_token * (3 * len(text) + 8))()
        results.append(ids[: llama_cpp.llama_tokenize(model.vocab, text, len(text), ids, len(ids), True, True)])
    return results
