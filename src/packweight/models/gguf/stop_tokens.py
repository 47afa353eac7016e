"""The tokens at which llama.cpp ends a generation. It knows some by a key of the file, and many by their text."""

from typing import Any

from packweight.architectures.record import Values
from packweight.models.gguf.vocabulary import PREFIX, list_of, token_id, tokenizer_kind, with_usual_ids

# fmt: off
_ENDS = frozenset({
    "<|eot_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>",
    "<end_of_turn>", "<|endoftext|>", "</s>", "<|eom_id|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|end_of_text|>",
    "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[e~[",
    "<|ifm|im_end|>",
})
_INFILL_STARTS = frozenset({
    "<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim\u2581begin\uff5c>", "<PRE>", "\u2581<PRE>",
    "<|code_prefix|>", "<|prefix|>", "<|plamo:fim_prefix|>",
})
# fmt: on
# Markers of fill-in-the-middle prompts. Their texts count only where the key is absent.
_INFILL_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
_GLM_ENDS = frozenset({"<|user|>", "<|observation|>"})  # GLM ends a turn by opening the next
_OLLAMA_KEY = "eos_token_ids"


def stop_tokens(metadata: Values, size: int) -> list[int]:
    """The file's end-of-sequence token comes first. `size` is that of the vocabulary."""
    metadata, ids = with_usual_ids(metadata), _ids(metadata, size)
    is_glm = "glm" in str(metadata.get("general.architecture")) or metadata.get(PREFIX + "pre") == "flint"
    stops = [token_id(metadata, role, size) for role in ("eos", "eot", "eom")]
    stops += [number for number in list_of(metadata, _OLLAMA_KEY, int) if 0 <= number < size]
    stops += sorted(ids[text] for text in (_ENDS | _GLM_ENDS if is_glm else _ENDS) if text in ids)
    for role, texts in _INFILL_ENDS.items():
        stated = token_id(metadata, role, size)
        stops += [ids.get(text) for text in texts] if stated is None else [stated]
    exceptions = []
    if ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}:
        exceptions.append(ids.get("<|end|>"))  # in gpt-oss and Solar it closes the reasoning, and the answer follows
    if ids.keys() & {"<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="'}:
        exceptions.append(ids.get("</s>"))  # an HTML tag in Gemma 4, PLaMo and Beam
    return [number for number in dict.fromkeys(stops) if number is not None and number not in exceptions]


def stop_token_keys(metadata: Values, stops: list[int], size: int) -> dict[str, Any]:
    """The changes to a file's keys that make llama.cpp stop at `stops`, as far as keys can. None removes a key."""
    ids = _ids(metadata, size)
    changes: dict[str, Any] = {PREFIX + _OLLAMA_KEY: None}
    roles = ["eot", "eom"]
    if token_id(metadata, "eos", size) is None:
        roles.insert(0, "eos")
    can_infill = ids.keys() & _INFILL_STARTS or any(PREFIX + f"{r}_token_id" in metadata for r in ("fim_pre", "prefix"))
    if not can_infill:  # then these keys do nothing but stop it
        roles += [role for role, texts in _INFILL_ENDS.items() if not ids.keys() & texts]
    changes |= {f"{PREFIX}{role}_token_id": None for role in roles}
    left = [number for number in dict.fromkeys(stops) if number != token_id(metadata, "eos", size)]
    known = set(stop_tokens({key: value for key, value in metadata.items() if key not in changes}, size))
    for role in roles:
        # Those that llama.cpp knows by their text get what keys remain, for the sake of its older versions.
        choices = [number for number in left if number not in known] or ([] if role in _INFILL_ENDS else left)
        if choices:
            number = changes[f"{PREFIX}{role}_token_id"] = left[0] if role == "eos" else choices[-1]
            left.remove(number)
    return changes


def _ids(metadata: Values, size: int) -> dict[str, int]:
    tokens = [] if tokenizer_kind(metadata) == "none" else list_of(metadata, "tokens", str)[:size]
    return {token: number for number, token in enumerate(tokens)}
