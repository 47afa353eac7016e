"""Makes the files of this folder: python make.py LLAMA_CPP_CHECKOUT

Each pair is a model of tests/tiny_vision.py, written losslessly by llama.cpp's converter without and with --mmproj.
expected.safetensors holds the source models' logits for a picture and a question, and for the question alone.
"""

import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent


def convert(folder, architecture, path, kind):
    import conversion
    import gguf

    base = conversion.get_model_class(architecture, mmproj=kind == "mmproj")

    class WithByteLevelVocabulary(base):
        model_arch = base.model_arch
        no_mtp = True

        def set_vocab(self):
            self._set_vocab_gpt2()

        def get_vocab_base_pre(self, tokenizer):
            return "gpt-2"

    WithByteLevelVocabulary(folder, gguf.LlamaFileType.MOSTLY_BF16, path, model_name=path.stem).write()


def main(llama_cpp):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py", str(HERE.parents[2])]
    from tiny_vision import FAMILIES, inputs_of, last_logits, picture, save_folder, stock_processor

    expected = {}
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as name:
            model, processor = save_folder(family, folder := Path(name)), stock_processor(family)
            expected[family] = last_logits(model, inputs_of(processor, picture(family)))
            expected[f"{family}.text"] = last_logits(model, inputs_of(processor))
            # The converter knows the tensors as the released checkpoints have them.
            state = load_file(folder / "model.safetensors")
            if family == "gemma3":
                state = {
                    n.replace("tower.", "tower.vision_model.") if "_model." not in n else n: t for n, t in state.items()
                }
            if family == "qwen3_vl_moe":
                state = {name: t.mT.contiguous() if ".experts." in name else t for name, t in state.items()}
            save_file(state, folder / "model.safetensors")
            text = "VLlama3ForCausalLM" if family == "idefics3" else type(model).__name__  # as SmolVLM's config says
            convert(folder, text, HERE / f"{family}.gguf", "text")
            convert(folder, type(model).__name__, HERE / f"mmproj-{family}.gguf", "mmproj")
    save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
