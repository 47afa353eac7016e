"""The whole loop of `generate` on the engine. transformers prepares the call, and hands it over as a custom method."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList, generation
from transformers.generation.utils import GenerateDecoderOnlyOutput

from packweight import upstream
from packweight.architectures.families import MULTIMODAL, Multimodal
from packweight.engine.checks import require
from packweight.engine.executor import Executor, LanguageModel
from packweight.engine.sequence import Sequence
from packweight.models.fused.cache import is_served, link_of, linked
from packweight.models.fused.describe import ENDS, describe_ends
from packweight.models.fused.prefill import Prompt, mark_padding, prefill, text_positions
from packweight.models.fused.settings import Choice, read_processors
from packweight.models.fused.step import CACHE_NAMES
from packweight.models.fused.watch import have_hooks

_POSITIONAL = tuple(inspect.signature(GenerationMixin.generate).parameters)[1:-1]
# Arguments and settings that ask for what only transformers' own loops do.
_FOREIGN = (
    *("logits_processor", "prefix_allowed_tokens_fn", "synced_gpus", "assistant_model", "custom_generate"),
    *("assistant_tokenizer", "negative_prompt_ids", "position_ids", "token_healing", "prefill_chunk_size"),
    *("output_scores", "output_attentions", "output_hidden_states", "output_router_logits", "is_assistant"),
)
# What transformers' loop calls, and the engine's does not.
_LOOP_METHODS = {"forward", "prepare_inputs_for_generation", *upstream.LOOP_METHODS}
# The starts of the names of inputs that only the prompt has.
_PROMPT_INPUTS = (
    *("inputs_embeds", "pixel_", "image_", "video_", "input_features", "mm_", "token_type_ids", "spatial_shapes"),
    *("second_per_grid_ts", "num_frames_per_video"),
)


def generate(model: Any, decoder: Any, executor: Executor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raises UnsupportedError, with nothing changed, for a call that transformers' loop has to serve."""
    arguments = dict(zip(_POSITIONAL, args, strict=False))
    require(len(arguments) == len(args) and not arguments.keys() & kwargs.keys(), "the call is wrong")
    arguments |= kwargs
    configs = (arguments.get("generation_config"), model.generation_config)

    def setting(name: str) -> Any:
        values = (arguments.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    asked = (setting(name) for name in _FOREIGN)
    require(not any(isinstance(value, Tensor) or value for value in asked), "the call asks for more")
    require(setting("num_beams") in (None, 1) and setting("cache_implementation") in (None, "dynamic"), "it has beams")
    check_model(model, decoder)
    if stop_strings := arguments.get("stop_strings", setting("stop_strings")):
        # transformers gives a custom method's call no tokenizer, and so could not make this criterion.
        require(arguments.get("tokenizer") is not None and configs[0] is None, "its stop strings are in a config")
        criteria = StoppingCriteriaList(arguments.get("stopping_criteria") or ())
        require(not any(type(each) is generation.StopStringCriteria for each in criteria), "they are given twice")
        criteria.insert(0, generation.StopStringCriteria(arguments["tokenizer"], stop_strings))
        arguments |= {"stop_strings": None, "stopping_criteria": criteria}
    streamer = arguments.pop("streamer", None)

    def decode(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        require(generation_config.get_generation_mode() in ("greedy_search", "sample"), "it is no plain search")
        choice = read_processors(logits_processor, generation_config.do_sample, len(input_ids))
        require(max(choice.unpenalised) <= input_ids.shape[1], "its padding is not in the ids")
        call = _Call(model, decoder, executor, input_ids, generation_config, inputs)
        return call.run(choice, stopping_criteria, streamer)

    return GenerationMixin.generate(model, **arguments | {"custom_generate": decode})


def check_model(model: Any, decoder: Any) -> None:
    """The engine takes the place of every module from the model down to the decoder, and of their ends."""
    require(type(model).generate is GenerationMixin.generate and hasattr(model, "lm_head"), "its loop is its own")
    around = [model, *([] if model.model is decoder else [model.model])]
    require(any(decoder is module for module in around[-1].children()), "its decoder lies deeper")
    ends = [module for name, end in decoder.named_children() if name in ENDS for module in end.modules()]
    replaced = {name for module in (*around, *ends) for name in vars(module)}
    require(not replaced & _LOOP_METHODS, "a method has been replaced")
    require(not have_hooks([*around, decoder, *ends, *model.lm_head.modules()]), "a module has a hook")
    require(not any(map(upstream.is_compiled, around)), "it is compiled")


class _Call:
    """Making one checks the call and changes nothing."""

    def __init__(
        self, model: Any, decoder: Any, executor: Executor, ids: Tensor, config: Any, inputs: dict[str, Any]
    ) -> None:
        self._model, self._ids, self._config, self._inputs = model, ids, config, inputs
        self._cache_name = next((name for name in CACHE_NAMES if name in inputs), "")
        require(bool(self._cache_name), "it has no cache")
        self._cache = inputs[self._cache_name]  # prepared by transformers
        usual = (self._cache_name, "attention_mask", "position_ids", "use_cache", "logits_to_keep")
        more = {name: value for name, value in inputs.items() if name not in usual and not _is_blank(name, value)}
        require(all(name.startswith(_PROMPT_INPUTS) for name in more), "the model gets further inputs")
        require(inputs["use_cache"] and is_served(self._cache, executor), "the cache is of another kind")
        require(ids.dim() == 2 and ids.dtype in (torch.int32, torch.int64), "the ids are unusual")
        self._is_text = not more

        positions: Any = inputs.get("position_ids")
        mask = inputs.get("attention_mask")
        require(positions is not None, "the model takes no positions")
        devices = {each.device for each in (ids, positions, mask) if each is not None}
        require(devices == {executor.device}, "the inputs are on another device")
        batch, length, seen = len(ids), positions.shape[-1], int(self._cache.get_seq_length())
        given = more["inputs_embeds"].shape[1] if "inputs_embeds" in more else ids.shape[1]
        # With a cache, the ids are either all so far or only the new ones.
        require(seen < length and given in (length, length - seen), "the cache is longer than the prompt")
        require(self._is_text or not seen, "it continues a cache with more than text")
        require(mask is None or (mask.shape == (batch, length) and mask[:, -1].all()), "it ends in padding")
        self._new = length - seen
        self._positions = text_positions(
            positions[..., seen:] if self._is_text else positions[..., -1:], batch
        ).tolist()
        self._visible = [[True] * length] * batch if mask is None else mask.bool().tolist()

        last_position = int(positions.max()) + config.max_length - ids.shape[1]
        self._engine = LanguageModel(executor, describe_ends(model, decoder, last_position))
        self._dtype = decoder.embed_tokens.weight.dtype
        blanked = MULTIMODAL.get(model.config.model_type, Multimodal()).blanked
        self._renamed = {getattr(model.config, name, None): decoder.config.pad_token_id for name in blanked}
        pad = upstream.pad_token_tensor(config)
        self._pad: Any = None if pad is None else int(pad.flatten()[0])
        tokens = [*ids.flatten().tolist(), *([] if self._pad is None or batch == 1 else [self._pad])]
        tokens = [self._renamed.get(token, token) for token in tokens] if self._is_text else tokens[ids.numel() :]
        require(not tokens or 0 <= min(tokens) <= max(tokens) < self._engine.vocabulary, "a token has no embedding")
        # Otherwise padding need not run, and a sequence that has ended can leave.
        self._shows_state = bool(config.return_dict_in_generate or upstream.is_callers_cache(self._cache))

    def _sequences(self) -> list[Sequence]:
        sequences = linked(self._cache, self._engine.executor, len(self._ids), self._dtype).sequences
        for sequence, visible in zip(sequences, self._visible, strict=True):
            mark_padding(sequence, visible)
            sequence.planned_length = len(visible) + self._config.max_length - self._ids.shape[1]
        return sequences

    def _prefill(self) -> tuple[list[Sequence], Tensor]:
        if not self._is_text:
            inputs = self._model.prepare_inputs_for_generation(self._ids, is_first_iteration=True, **self._inputs)
            logits = self._model(**inputs, return_dict=True).logits[:, -1].to(torch.float32, copy=True)
            return self._sequences(), logits
        sequences = self._sequences()
        tokens = [[self._renamed.get(token, token) for token in row] for row in self._ids[:, -self._new :].tolist()]
        prompts = list(map(Prompt, tokens, self._positions, self._visible))
        if not self._shows_state and not sequences[0].length:
            prompts = [prompt.unpadded() for prompt in prompts]
            for sequence in sequences:
                sequence.reversible = False
        return sequences, prefill(self._engine, sequences, prompts)

    def run(self, choice: Choice, criteria: Any, streamer: Any) -> Any:
        config, batch, rows = self._config, len(self._ids), self._ids.tolist()
        stopping = _Stopping(criteria, self._ids)
        seeds = torch.randint(2**62, (batch,), device="cpu").tolist() if config.do_sample else [0] * batch
        prompts = [row[first:] for row, first in zip(rows, choice.unpenalised, strict=True)]
        sampler = self._engine.executor.sampler(choice.sampling, prompts, seeds)
        kept_logits: list[Tensor] | None = [] if config.return_dict_in_generate and config.output_logits else None
        if streamer is not None:
            streamer.put(self._ids.cpu())
        sequences, logits = self._prefill()
        running, ended, positions = list(range(batch)), [False] * batch, [row[-1] for row in self._positions]
        while True:
            if kept_logits is not None:
                kept_logits.append(logits.clone())
            tokens = [self._pad] * batch
            for row, token in zip(
                running, sampler.choose(logits, running, choice.suppressed(len(rows[0]))), strict=True
            ):
                if not (ended[row] and stopping.pads):
                    tokens[row] = token
            for row, token in zip(rows, tokens, strict=True):
                row.append(token)
            ended = stopping.after(tokens, ended)
            if streamer is not None:
                streamer.put(torch.tensor(tokens, device="cpu"))
            if all(ended):
                break
            if stopping.pads and not self._shows_state:
                running = [row for row in running if not ended[row]]
            if self._shows_state and getattr(link_of(self._cache), "sequences", None) is not sequences:
                sequences = self._sequences()  # a streamer or a criterion has touched the cache
            positions = [position + 1 for position in positions]
            fed = [[self._renamed.get(tokens[row], tokens[row])] for row in running]
            logits = self._engine.logits(
                [sequences[row] for row in running], fed, [[positions[row]] for row in running]
            )
        if streamer is not None:
            streamer.end()
        result = torch.tensor(rows, device=self._ids.device)
        if not config.return_dict_in_generate:
            return result
        all_logits = None if kept_logits is None else tuple(kept_logits)
        return GenerateDecoderOnlyOutput(sequences=result, logits=all_logits, **{self._cache_name: self._cache})


def _is_blank(name: str, value: Any) -> bool:
    if isinstance(value, Tensor):
        return name.endswith("token_type_ids") and not value.any()
    return value is None or (name == "mm_encoder_outputs" and all(each is None for each in value.values()))


class _Stopping:
    """transformers' stopping criteria. The two that every call has need no tensors."""

    def __init__(self, criteria: Any, ids: Tensor) -> None:
        self.pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)  # after a sequence's end
        self._ids, self._length, self._longest = ids, ids.shape[1], float("inf")
        self._end_tokens: set[int] = set()
        self._others = StoppingCriteriaList()
        for criterion in criteria:
            limit = getattr(criterion, "max_position_embeddings", None)  # beyond which it warns
            if type(criterion) is generation.EosTokenCriteria:
                self._end_tokens.update(criterion.eos_token_id.flatten().tolist())
            elif type(criterion) is generation.MaxLengthCriteria and criterion.max_length <= (limit or float("inf")):
                self._longest = min(self._longest, criterion.max_length)
            else:
                self._others.append(criterion)

    def after(self, tokens: list[Any], ended: list[bool]) -> list[bool]:
        self._length += 1
        full = self._length >= self._longest
        ended = [was or full or token in self._end_tokens for was, token in zip(ended, tokens, strict=True)]
        if not self._others:
            return ended
        self._ids = torch.cat([self._ids, torch.tensor(tokens, device=self._ids.device)[:, None]], 1)
        return [was or now for was, now in zip(ended, self._others(self._ids, None).tolist(), strict=True)]
