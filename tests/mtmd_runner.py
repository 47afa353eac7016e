"""Asks libmtmd and libllama about a picture, in a process of its own, since they abort on what they do not expect."""

import ctypes
import subprocess
import sys

import numpy as np


def mtmd_logits(model, mmproj, image, before, after):
    """Those that follow the text `before`, the image and the text `after`."""
    np.save(f"{model}.image.npy", np.asarray(image))
    result = subprocess.run([sys.executable, __file__, model, mmproj, before, after], capture_output=True)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-1500:]
    return np.load(f"{model}.npy")


def _run(path, mmproj, before, after):
    import llama_cpp as llama
    from llama_cpp import mtmd_cpp as mtmd

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    assert model
    settings, options = llama.llama_context_default_params(), mtmd.mtmd_context_params_default()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 512, 1, 1
    settings.type_k = settings.type_v = llama.GGML_TYPE_F32
    settings.flash_attn_type = options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    options.n_threads, options.warmup = 1, False
    context, vision = (
        llama.llama_init_from_model(model, settings),
        mtmd.mtmd_init_from_file(mmproj.encode(), model, options),
    )
    assert context and vision
    pixels = np.load(f"{path}.image.npy")
    bitmap = mtmd.mtmd_bitmap_init(
        pixels.shape[1], pixels.shape[0], pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
    )
    prompt = before.encode() + mtmd.mtmd_default_marker() + after.encode()
    text, chunks = mtmd.mtmd_input_text(prompt, len(prompt), False, True), mtmd.mtmd_input_chunks_init()
    assert mtmd.mtmd_tokenize(vision, chunks, ctypes.byref(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1) == 0
    assert mtmd.mtmd_helper_eval_chunks(vision, context, chunks, 0, 0, 512, True, ctypes.byref(llama.llama_pos())) == 0
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    np.save(f"{path}.npy", np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (size,)))


if __name__ == "__main__":
    _run(*sys.argv[1:])
