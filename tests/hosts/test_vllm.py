"""The plug-in in a real vLLM, against packweight's own generation. `make test-hosts` makes their environment."""

import contextlib
import copy
import functools
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import packweight as pw
from packweight.models.pretrained import open_model

pytestmark = [pytest.mark.hosts, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]

PROMPTS = ["A quantized weight is a tensor in a stock layer.", "Hello"]
NEW_TOKENS = 12
PATIENCE = 1200  # seconds
# Without the first three, vLLM and gloo reach beyond loopback.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
# vLLM pads this vocabulary, and two ranks cannot cut 256 inputs of a K-quant but can cut 512.
SIZES = {"vocab_size": 300, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "head_dim": 64, "max_position_embeddings": 256}
SCALED = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
LINEAR = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32, **SCALED}
GEMMA = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA["rope_parameters"] = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 1e3}}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}

# Each checkpoint's model type, changes to its config, format, and options of `quantize_model`.
CHECKPOINTS = {
    "llama.gguf": ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3}, "q4_k_m", {}),
    "exl2-experts": ("mixtral", {"intermediate_size": 64}, "exl2", {}),
    "higgs": ("llama", {}, "higgs4", {}),
    "qwen2.gguf": ("qwen2", {"num_key_value_heads": 1, "tie_word_embeddings": True}, "q4_k_m", {}),
    "nf4": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR}, "nf4", {"skip": "k_proj"}),
    "exl2-tied": ("qwen3", {"tie_word_embeddings": True, "intermediate_size": 64}, "exl2", {}),
    "qwen3.gguf": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **SCALED}}, "q8_0", {}),
    "mistral": ("mistral", {"sliding_window": 8}, "w4a16", {}),
    "phi3.gguf": ("phi3", {"partial_rotary_factor": 0.5}, "q4_0", {}),
    "gemma3": ("gemma3_text", GEMMA, "nf4", {}),
    "gemma3-untied": ("gemma3_text", GEMMA | {"tie_word_embeddings": False}, "nf4", {}),
    "granite.gguf": ("granite", GRANITE, "q4_0", {}),
    "olmoe.gguf": ("olmoe", {"intermediate_size": 64, "num_key_value_heads": 4}, "q4_0", {}),
    "qwen2_moe.gguf": ("qwen2_moe", {}, "q4_0", {}),
    "qwen3_moe.gguf": ("qwen3_moe", {"norm_topk_prob": True}, "q4_0", {}),
}
UNSUPPORTED = {
    "gpt2": ("gpt2", {}, "nf4", {}),
    "clipped": ("olmoe", {"clip_qkv": 1.0, "intermediate_size": 64, "num_key_value_heads": 4}, "nf4", {}),
    "longrope": ("llama", {"rope_parameters": LONGROPE}, "nf4", {}),
}
# Folders whose tensors were changed afterwards, each with the checkpoint that it starts from.
EDITED = {
    "copied head": ("dense exl2-tied", lambda old: old | {"lm_head.weight": old["model.embed_tokens.weight"].clone()}),
    "no key bias": ("nf4", lambda old: {key: x for key, x in old.items() if "1.self_attn.k_proj.bias" not in key}),
}
MAIN = ["llama.gguf", "exl2-experts", "higgs"]
LAYOUTS = {
    "one rank": (1, {}, [*CHECKPOINTS, "copied head"]),
    "tensor": (2, {"tensor_parallel_size": 2}, list(CHECKPOINTS)),
    "pipeline": (2, {"pipeline_parallel_size": 2}, MAIN),
    "expert": (2, {"tensor_parallel_size": 2, "enable_expert_parallel": True}, ["exl2-experts"]),
}
# Each with its checkpoint, vLLM's options, and what the error says.
REFUSALS = {
    "family": ("gpt2", {}, "does not run gpt2 models"),
    "rope": ("longrope", {}, "does not run longrope rotary"),
    "setting": ("clipped", {}, "clip_qkv=1.0"),
    "lora": ("nf4", {"enable_lora": True}, "--enable-lora"),
    "draft": ("nf4", {"speculative_config": {"model": "draft", "num_speculative_tokens": 2}}, "--speculative-config"),
    "pooling": ("nf4", {"runner": "pooling"}, "--runner=pooling"),
    "loader": ("nf4", {"load_format": "dummy"}, "--load-format=dummy"),
    "incomplete": ("no key bias", {}, "lacks 'model.layers.1.self_attn.k_proj.bias'"),
}


def byte_tokenizer():
    pairs = ByteLevelBPETokenizer()
    pairs.train_from_iterator(PROMPTS * 2, 280, special_tokens=["<pad>", "<s>", "</s>"], show_progress=False)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=pairs._tokenizer, chat_template=template, **special)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return os.environ | ENVIRONMENT | {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")

    @functools.cache
    def saved(name):
        if name in EDITED:
            original, edit = EDITED[name]
            weights = shutil.copytree(saved(original), folder / name) / "model.safetensors"
            save_file(edit(load_file(Path(saved(original), weights.name))), weights, {"format": "pt"})
            return str(folder / name)
        torch.manual_seed(0)
        model_type, changes, format, options = (CHECKPOINTS | UNSUPPORTED)[name.removeprefix("dense ")]
        model = tiny_model(model_type, **copy.deepcopy(SIZES | changes))
        for norm in (weight for key, weight in model.named_parameters() if "norm" in key):
            norm.data += torch.randn_like(norm) / 4
        if name.startswith("dense "):
            model.save_pretrained(folder / name)
            byte_tokenizer().save_pretrained(folder / name)
        else:
            pw.save(pw.quantize_model(model, format, **options), folder / name, tokenizer=byte_tokenizer())
        return str(folder / name)

    return saved


@functools.cache
def own_answers(source):
    model, tokenizer, answers = pw.from_pretrained(source), pw.load_tokenizer(source), []
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        with pw.precision("exact"):
            output = model.generate(ids, **options)
        logprobs = torch.cat(output.logits).log_softmax(-1).topk(5).values.flatten()
        answers.append((output.sequences[0, ids.shape[1] :].tolist(), logprobs.tolist()))
    return answers


@contextlib.contextmanager
def running(command, environment):
    process = subprocess.Popen([sys.executable, *map(str, command)], env=environment, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too


@pytest.fixture(scope="module")
def results(checkpoint, environment, tmp_path_factory):
    def job(name, options):
        source = checkpoint(name)
        architecture = type(open_model(source).skeleton()).__name__
        inputs = {"prompts": PROMPTS, "tokens": NEW_TOKENS}
        return {"source": source, "architecture": architecture, "options": options, **inputs}

    @functools.cache
    def of_each_rank(layout):
        ranks, options, names = LAYOUTS[layout]
        # A process's first model makes its groups, and only one with experts makes theirs.
        jobs = {name: job(name, options) for name in sorted(names, key=lambda name: name != "exl2-experts")}
        if ranks == 1:
            jobs |= {f"{name} in 16 bits": job(name, {"dtype": "auto"}) for name in MAIN}
            jobs["unasked"] = job("dense nf4", {"quantization": None, "enforce_eager": True})
            # Last, since an engine that fails while it loads may take the process groups with it.
            jobs |= {refusal: job(name, options) for refusal, (name, options, _) in REFUSALS.items()}
        folder = tmp_path_factory.mktemp("ranks")
        (folder / "jobs.json").write_text(json.dumps(jobs))
        script, variables = Path(__file__).with_name("vllm_rank.py"), {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        with contextlib.ExitStack() as stack:
            commands = [[script, folder, rank, ranks] for rank in range(ranks)]
            for process in [stack.enter_context(running(command, environment | variables)) for command in commands]:
                process.wait(PATIENCE)
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]

    return of_each_rank


def check_answers(result, source):
    assert "error" not in result, result["error"]
    for index, (tokens, logprobs) in enumerate(own_answers(source)):
        assert result["tokens"][index] == tokens
        assert result["logprobs"][index] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize(("layout", "name"), [(layout, name) for layout in LAYOUTS for name in LAYOUTS[layout][2]])
def test_greedy_tokens_are_packweights_own(results, checkpoint, layout, name):
    for rank in results(layout):
        check_answers(rank[name], checkpoint(name))


@pytest.mark.parametrize("name", MAIN)
def test_weights_stay_packed_and_two_ranks_hold_half_each(results, checkpoint, name):
    own = [each for each in pw.from_pretrained(checkpoint(name)).parameters() if isinstance(each, pw.PackedTensor)]
    whole = results("one rank")[0][name]["weights"]
    formats = {part for format, _ in whole.values() for part in format.split("+")}
    assert formats >= {part for weight in own for part in weight.format.split("+")} - {"f16", "bf16"}
    for rank in results("tensor"):
        shares = rank[name]["weights"]
        assert shares.keys() == whole.keys()
        assert sum(size for _, size in shares.values()) < 0.6 * sum(size for _, size in whole.values())


@pytest.mark.parametrize("name", MAIN)
def test_the_default_dtype_computes_the_same_in_16_bits(results, checkpoint, name):
    result = results("one rank")[0][f"{name} in 16 bits"]
    assert "error" not in result, result["error"]
    # Only the first token's: in 16 bits a near tie may go the other way.
    for got, (_, own) in zip(result["logprobs"], own_answers(checkpoint(name)), strict=True):
        assert got[:5] == pytest.approx(own[:5], abs=0.15)


def test_projections_of_different_formats_are_merged(results):
    for name in ("llama.gguf", "nf4"):
        assert "+" in results("one rank")[0][name]["weights"]["model.layers.1.self_attn.qkv_proj.weight"][0]


@pytest.mark.parametrize("refusal", REFUSALS)
def test_what_cannot_run_is_refused_by_name(results, refusal):
    error = results("one rank")[0][refusal]["error"]
    assert error.startswith("PackweightError") and REFUSALS[refusal][2] in error


def test_vllm_runs_by_itself_unless_packweight_is_asked_for(results, checkpoint):
    result = results("one rank")[0]["unasked"]
    check_answers(result, checkpoint("dense nf4"))
    assert result["quantization"] is None and result["folder"] == checkpoint("dense nf4")


def test_vllm_serve_chats_from_a_gguf_file_on_two_ranks(checkpoint, environment, tmp_path):
    # The command looks up the version of "vllm", and this build is installed under another name.
    (tmp_path / "vllm.dist-info").mkdir()
    (tmp_path / "vllm.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
    paths = filter(None, [str(tmp_path), os.getenv("PYTHONPATH")])
    environment = environment | {"PYTHONPATH": os.pathsep.join(paths)}
    source, messages = checkpoint("llama.gguf"), [{"role": "user", "content": "Hello"}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["-m", "vllm.entrypoints.cli.main", "serve", source, "--quantization", "packweight", "--dtype", "float32"]
    command += ["--tensor-parallel-size", 2, "--kv-cache-memory-bytes", 32 << 20, "--host", "127.0.0.1", "--port", port]
    body = {"model": source, "messages": messages, "temperature": 0, "max_tokens": 4, "return_token_ids": True}
    url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    direct, answer = urllib.request.build_opener(urllib.request.ProxyHandler({})), None
    with running(command, environment) as server:
        deadline = time.monotonic() + PATIENCE
        while answer is None:
            assert server.poll() is None and time.monotonic() < deadline
            try:
                answer = json.load(direct.open(urllib.request.Request(url, json.dumps(body).encode(), headers)))
            except urllib.error.URLError as error:
                assert isinstance(error.reason, ConnectionError), error
                time.sleep(1)
    prompt = pw.load_tokenizer(source).apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    own = pw.from_pretrained(source).generate(prompt["input_ids"], max_new_tokens=4, do_sample=False)
    assert answer["prompt_token_ids"] + answer["choices"][0]["token_ids"] == own[0].tolist()
