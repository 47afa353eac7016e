"""Runs GGUF files in llama.cpp, each in a process of its own, since llama.cpp aborts on what it does not expect."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np


class LlamaCpp:
    def __enter__(self):
        self._server = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        return self

    def __exit__(self, *error):
        self._server.communicate()

    def outputs(self, path, ids, lora=None, decoder_ids=None, pooled=False):
        """The logits, or an encoder's states, at the context that the file declares. None if it does not run."""
        print(
            json.dumps([str(path), ids, lora and str(lora), decoder_ids, pooled]), file=self._server.stdin, flush=True
        )
        return np.load(f"{path}.npy") if self._server.stdout.readline().strip() == "0" else None

    @staticmethod
    def complaint(path):
        return Path(f"{path}.log").read_text(errors="replace")[-600:]


def _batch(llama, ids):
    batch = llama.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for place, token in enumerate(ids):
        batch.token[place], batch.pos[place], batch.logits[place] = token, place, True
        batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
    return batch


def _run(llama, path, ids, lora, decoder_ids, pooled):
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    assert model
    name, settings = ctypes.create_string_buffer(64), llama.llama_context_default_params()
    llama.llama_model_meta_val_str(model, b"general.architecture", name, len(name))
    encodes = name.value in (b"t5encoder", b"bert", b"modern-bert", b"gemma-embedding")
    if not pooled:
        settings.pooling_type = llama.LLAMA_POOLING_TYPE_NONE
    settings.n_ctx, settings.n_threads, settings.n_threads_batch, settings.embeddings = 0, 1, 1, encodes or pooled
    settings.type_k = settings.type_v = llama.GGML_TYPE_F32
    settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = llama.llama_init_from_model(model, settings)
    assert context
    if lora:
        adapter = llama.llama_adapter_lora_init(model, lora.encode())
        assert adapter
        adapters = (llama.llama_adapter_lora_p_ctypes * 1)(adapter)
        assert llama.llama_set_adapters_lora(context, adapters, 1, (ctypes.c_float * 1)(1.0)) == 0
    if decoder_ids:
        assert llama.llama_encode(context, _batch(llama, ids)) == 0
        ids = decoder_ids
    assert (llama.llama_encode if encodes else llama.llama_decode)(context, _batch(llama, ids)) == 0
    if pooled:
        values, width, ids = llama.llama_get_embeddings_seq(context, 0), llama.llama_model_n_embd(model), [0]
    elif encodes:
        values, width = llama.llama_get_embeddings(context), llama.llama_model_n_embd(model)
    else:
        values, width = llama.llama_get_logits(context), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    np.save(f"{path}.npy", np.ctypeslib.as_array(values, (len(ids), width)))


def _serve():
    import llama_cpp

    llama_cpp.llama_backend_init()
    for line in sys.stdin:
        path, *request = json.loads(line)
        if not (child := os.fork()):
            log = os.open(f"{path}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(log, 1)
            os.dup2(log, 2)
            _run(llama_cpp, path, *request)
            return
        print(os.waitpid(child, 0)[1], flush=True)


if __name__ == "__main__":
    os.environ["GGML_NO_BACKTRACE"] = "1"
    _serve()
