"""Makes the files of this folder: python make.py LLAMA_CPP_CHECKOUT

Each is a model of tests/tiny_embedders.py, written losslessly by llama.cpp's converter. expected.safetensors holds the
embeddings that sentence-transformers gives for the source folders, and transformers' logits for the T5 models.
"""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parents[2]), sys.argv[1], f"{sys.argv[1]}/gguf-py"]

import conversion  # noqa: E402
import gguf  # noqa: E402
import tiny_embedders as tiny  # noqa: E402


def convert(folder, name, architecture, has_vocabulary):
    base = conversion.get_model_class(architecture)

    class Converter(base):
        model_arch = base.model_arch

        def get_vocab_base_pre(self, tokenizer):  # it knows only published vocabularies
            return "gpt-2"

        def set_vocab(self):
            return super().set_vocab() if has_vocabulary else self.gguf_writer.add_tokenizer_model("none")

    options = {"model_name": name, "sentence_transformers_dense_modules": True}
    Converter(folder, gguf.LlamaFileType.MOSTLY_BF16, HERE / f"{name}.gguf", **options).write()


def encode(folder, **options):
    return SentenceTransformer(str(folder)).encode(tiny.TEXTS, convert_to_tensor=True, **options).contiguous()


expected = {"input_ids": torch.randint(3, 48, (1, 24), generator=torch.Generator().manual_seed(0))}
with tempfile.TemporaryDirectory() as work, torch.no_grad():
    for name in tiny.ENCODERS:
        folder = tiny.embedder_folder(Path(work, name), name)
        expected[name] = encode(folder)
        convert(folder, name, conversion.ModelBase.load_hparams(folder, False)["architectures"][0], True)
    for name, settings in tiny.OTHER_POOLINGS.items():
        expected[name] = encode(tiny.write_modules(tiny.embedder_folder(Path(work, name), "bert"), **settings))
    folder = tiny.embedder_folder(Path(work, "prompts"), "bert")
    tiny.write_modules(folder, "mean", normalize=False, encoder={"max_seq_length": 12}, whole=tiny.PROMPTS)
    expected |= {"document": encode(folder), "query": encode(folder, prompt_name="query")}
    for name in tiny.WHOLE_T5:
        model, ids = tiny.whole_t5(name), expected["input_ids"]
        expected[name] = model(ids, decoder_input_ids=ids[:, :8]).logits
        model.save_pretrained(folder := Path(work, name))
        convert(folder, name, type(model).__name__, False)
save_file(expected, HERE / "expected.safetensors")
