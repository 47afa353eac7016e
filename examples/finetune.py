"""Train a LoRA adapter on a text file, while the model's own weights stay packed.

    python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct README.md adapter --format nf4

Needs `pip install peft accelerate`.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments, set_seed

import packweight as pw


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file, a folder or a Hub id")
    parser.add_argument("text", type=Path, help="the UTF-8 text to train on")
    parser.add_argument("output", help="the folder for the adapter")
    parser.add_argument("--format", help="quantize a dense model to this format first")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=128, help="tokens in each step")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    args = parser.parse_args(argv)

    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        parser.error(f"{args.text} is not UTF-8 text; save it in that encoding")
    ids = pw.load_tokenizer(args.model)(text, verbose=False).input_ids
    pieces = [ids[start : start + args.length] for start in range(0, len(ids) - 1, args.length)]
    if not pieces:
        parser.error(f"{args.text} is too short to train on")

    model = pw.from_pretrained(args.model, format=args.format)

    # Expert stacks are parameters rather than layers, so peft finds them through target_parameters.
    packed = {name: weight for name, weight in model.named_parameters() if isinstance(weight, pw.PackedTensor)}
    stacks = [name for name, weight in packed.items() if weight.dim() == 3]
    set_seed(0)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", target_parameters=stacks, task_type="CAUSAL_LM")
    model = get_peft_model(model, lora)
    model.print_trainable_parameters()

    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        per_device_train_batch_size=1,
        gradient_checkpointing=True,
        dataloader_pin_memory=torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
    )
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": piece, "labels": piece} for piece in pieces])
    trainer.train()
    model.save_pretrained(args.output)


if __name__ == "__main__":
    try:
        main()
    except (pw.PackweightError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
