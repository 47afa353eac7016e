"""The tokenizers and chat formats of ChatGLM2, ChatGLM3 (SentencePiece) and GLM-4 (a tiktoken table)."""

import base64
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from packweight.checkpoints.folder.files import read_json
from packweight.errors import PackweightError
from packweight.models.chatglm.config import is_chatglm2, is_first_generation

# Each kind of vocabulary numbers these straight after its own tokens. ChatGLM2 and 3 spell <sop> and <eop> without
# brackets; as special tokens, those spellings would cut "philosophy" and "people" apart.
_MARKS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_GLM4_END = "<|endoftext|>"
_PREFIX = ("[gMASK]", "<sop>")
_TURN_ENDS = ("<|user|>", "<|observation|>")
_TABLE_START = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")

_ROLES_TEMPLATE = (
    "[gMASK]<sop>{%% for turn in messages %%}"
    "{{ '<|' + turn.role | replace('tool', 'observation') + '|>' + turn.get('metadata', '') + '\\n%s' + turn.content }}"
    "{%% endfor %%}{%% if add_generation_prompt %%}<|assistant|>{%% endif %%}"
)
# ChatGLM3 encodes a message apart from its heading, so SentencePiece starts it with a space.
_CHATGLM3_TEMPLATE, _GLM4_TEMPLATE = _ROLES_TEMPLATE % " ", _ROLES_TEMPLATE % ""
_CHATGLM2_TEMPLATE = (
    "[gMASK]<sop>{% set count = namespace(rounds=0) %}{% for turn in messages %}"
    "{% if turn.role == 'user' %}{% set count.rounds = count.rounds + 1 %}"
    "{{ '[Round ' ~ count.rounds ~ ']\\n\\n\u95ee\uff1a' + turn.content + '\\n\\n\u7b54\uff1a' }}"
    "{% else %}{{ turn.content + '\\n\\n' }}{% endif %}{% endfor %}"
)


class ChatGlmTokenizer(SentencePieceBackend):
    """ChatGLM2's and ChatGLM3's. Every prompt starts with [gMASK] and <sop>."""

    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    def tokenize(self, text: str, **options: Any) -> list[str]:
        return super().tokenize(text.replace("[gMASK]sop", "".join(_PREFIX)), **options)  # as published templates do

    def build_inputs_with_special_tokens(self, first: list[int], second: list[int] | None = None) -> list[int]:
        return self.convert_tokens_to_ids(list(_PREFIX)) + first + ([*second, self.eos_token_id] if second else [])

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        if already_has_special_tokens:
            return super().get_special_tokens_mask(token_ids_0, token_ids_1, already_has_special_tokens=True)
        return [1] * len(_PREFIX) + [0] * len(token_ids_0) + ([0] * len(token_ids_1) + [1] if token_ids_1 else [])

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        text = ""
        pieces: list[str] = []
        added = self.added_tokens_encoder
        for token in filter(None, tokens):
            if token in added:
                text, pieces = text + self._join_pieces(pieces) + token, []
            else:
                pieces.append(token)
        return text + self._join_pieces(pieces)

    def _join_pieces(self, pieces: list[str]) -> str:
        return self.sp_model.decode_pieces(pieces) if pieces else ""

    def _convert_id_to_token(self, index: int) -> str:
        return self.sp_model.id_to_piece(index) if 0 <= index < self.vocab_size else ""  # the model's is padded


class _TableConverter(TikTokenConverter):
    """GLM-4 splits text by the converter's default pattern."""

    @staticmethod
    def load_tiktoken_bpe(file: str) -> dict[bytes, int]:
        lines = (line.split() for line in Path(file).read_bytes().splitlines() if line)
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def read_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    file, settings = folder / "tokenizer.model", read_json(folder / "tokenizer_config.json")
    if is_first_generation(read_json(folder / "config.json")):
        raise PackweightError(f"{folder} is the first-generation ChatGLM-6B, whose tokenizer only its own code defines")
    if not file.is_file():
        raise PackweightError(f"{folder} has no tokenizer.model; copy it from the original model")
    saved = folder / "chat_template.jinja"
    try:
        tokenizer = _read_table(file, settings) if _is_table(file) else _read_pieces(file)
        template = saved.read_text(encoding="utf-8") if saved.is_file() else settings.get("chat_template")
    except (OSError, RuntimeError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise PackweightError(f"cannot read the tokenizer of {folder} ({error}); fetch its files again") from error
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


def turn_end_ids(folder: Path) -> list[int]:
    """ChatGLM3 ends a reply by opening the next turn, which its code knows but its config does not say."""
    file = folder / "tokenizer.model"
    if not file.is_file() or _is_table(file):
        return []
    added = read_tokenizer(folder).get_added_vocab()
    return [added[token] for token in _TURN_ENDS if token in added]


def _is_table(file: Path) -> bool:
    with file.open("rb") as stream:
        return _TABLE_START.match(stream.read(256)) is not None


def _read_pieces(file: Path) -> PreTrainedTokenizerBase:
    tokenizer = ChatGlmTokenizer(vocab_file=str(file), padding_side="left", name_or_path=str(file.parent))
    pieces = tokenizer.sp_model
    second = is_chatglm2(file.parent)
    unknown, end = pieces.id_to_piece(pieces.unk_id()), pieces.id_to_piece(max(pieces.eos_id(), 0))
    tokenizer.add_special_tokens({"unk_token": unknown, "pad_token": unknown, "eos_token": end})
    tokenizer.add_special_tokens({"extra_special_tokens": list(_MARKS if second else _MARKS + _ROLES)})
    tokenizer.chat_template = _CHATGLM2_TEMPLATE if second else _CHATGLM3_TEMPLATE
    return tokenizer


def _read_table(file: Path, settings: dict[str, Any]) -> PreTrainedTokenizerBase:
    backend = _TableConverter(str(file)).converted()
    listed = {int(number): token["content"] for number, token in settings.get("added_tokens_decoder", {}).items()}
    specials = [listed[number] for number in sorted(listed)] or [_GLM4_END, *_MARKS, *_ROLES]
    backend.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in specials])
    for number, token in listed.items():
        if backend.token_to_id(token) != number:
            raise ValueError(f"tokenizer_config.json gives {token} the number {number}, which is not the next free one")
    prefix = " ".join(_PREFIX)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{prefix} $A",
        pair=f"{prefix} $A $B",
        special_tokens=[(token, backend.token_to_id(token)) for token in _PREFIX],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=_GLM4_END,
        pad_token=_GLM4_END,
        extra_special_tokens=[token for token in specials if token != _GLM4_END],
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        chat_template=_GLM4_TEMPLATE,
        name_or_path=str(file.parent),
    )
