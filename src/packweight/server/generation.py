"""A language model behind the server: it checks a request, and makes the choices that the scheduler runs."""

import bisect
import functools
import random
import secrets
from typing import Any

import numpy as np
import torch
import transformers

from packweight.chat.dialects import CallFormat, reasoning_of
from packweight.chat.prompts import Prompt, Prompter
from packweight.chat.replies import Detokenizer, ReplyParser, find_call_format
from packweight.engine.sampler import Sampling
from packweight.errors import PackweightError
from packweight.models.continuation import context_limit
from packweight.server.choices import Choice, Rules
from packweight.server.grammars import Constraint, Grammars
from packweight.server.messages import template_arguments, template_messages, template_tools
from packweight.server.protocol import (
    MOST_CHOICES,
    ApiError,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    ToolChoice,
    listed,
)
from packweight.server.runners import runner_for

_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_COLDEST = 1e-4  # dividing by less can overflow
_UNSTATED_CONTEXT = 4096


def _longest_context(model: Any) -> int:
    """Beyond its original length, LongRoPE would have to compute the whole cache again."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return context_limit(model) or _UNSTATED_CONTEXT


class Generator:
    @torch.no_grad()
    def __init__(self, model: Any, prompter: Prompter, context: int | None, cache_bytes: int) -> None:
        self._prompter, self._tokenizer, self._settings = prompter, prompter.tokenizer, model.generation_config
        longest = _longest_context(model)
        self.runner = runner_for(model, longest)
        fitting = bisect.bisect(range(1, longest + 1), cache_bytes, key=self.runner.nbytes)
        self.context = context or fitting
        if self.context > longest:
            raise PackweightError(f"this model can be served with a context of at most {longest}, not {context}")
        if not 1 < self.context <= fitting:
            needed = self.runner.nbytes(max(self.context, 2)) / 1e9
            raise PackweightError(f"that context takes a cache of {needed:.3f} GB; raise --cache-gb")
        # This shows that the model runs, before anyone is told that it does.
        self._vocabulary = self.runner.step([self.runner.new_state()], [[0]], [[0]]).shape[1]
        ends = (self._settings.eos_token_id, self._tokenizer.eos_token_id)
        self._end_tokens = np.ravel(next((each for each in ends if each is not None), [])).tolist()
        self.grammars = Grammars(self._tokenizer, self._vocabulary, self._end_tokens)
        self._reasoning = reasoning_of(prompter.template, self._tokenizer)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))

    @functools.cached_property
    def _call_format(self) -> CallFormat | None:
        return find_call_format(self._prompter, self._reasoning, self._end_tokens)

    def completion(self, request: CompletionRequest) -> list[Choice]:
        texts = listed(request.prompt)
        if not 0 < len(texts) * request.n <= MOST_CHOICES:
            raise ApiError(400, f"the number of prompts times n must be from 1 to {MOST_CHOICES}", "prompt")
        self._check_characters(max(map(len, texts)))
        rules, choices = self._rules(request, request.logprobs), list[Choice]()
        for text in texts:
            prompt = self._prompter.raw(text) if isinstance(text, str) else Prompt(text)
            limit = self._limit(prompt, request.max_tokens)
            for sampler in self._samplers(request, prompt):
                reader = Detokenizer(self._tokenizer, prompt.ids, "\n".join(rules.stop)), ReplyParser(self._tokenizer)
                choices.append(Choice(len(choices), prompt, limit, rules, sampler, reader, None))
        return choices

    def chat(self, request: ChatRequest) -> list[Choice]:
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        rules = self._rules(request, request.top_logprobs if request.logprobs else None)
        messages, tools = template_messages(request, self._prompter), template_tools(request, self._prompter)
        self._check_characters(sum(len(message["content"]) for message in messages))
        calls = self._call_format if tools else None
        if tools and request.tool_choice == "auto" and calls is None:
            raise ApiError(400, 'this model\'s tool calls cannot be read, unless tool_choice is "required"', "tools")
        arguments = template_arguments(request, self._prompter)
        prompt = self._prompter.chat(messages, tools, arguments)
        if len(messages) > 1 and (places := self._prompter.left_out(messages, tools, arguments)):
            problem = f"this model's chat template leaves out a {request.messages[places[0]].role} message there"
            raise ApiError(400, f"messages.{places[0]}: {problem}", "messages")
        prompt, constraint = self._constrained(request, prompt, calls)
        limit = self._limit(
            prompt, min(filter(None, (request.max_tokens, request.max_completion_tokens)), default=None)
        )
        choices = []
        for index, sampler in enumerate(self._samplers(request, prompt)):
            parser = ReplyParser(self._tokenizer, prompt.ids, self._reasoning, calls, tools)
            own = constraint and constraint._replace(matcher=constraint.matcher.deep_copy())
            reader = Detokenizer(self._tokenizer, marks="\n".join([parser.marks, *rules.stop])), parser
            choices.append(Choice(index, prompt, limit, rules, sampler, reader, own))
        return choices

    def _constrained(
        self, request: ChatRequest, prompt: Prompt, calls: CallFormat | None
    ) -> tuple[Prompt, Constraint | None]:
        constraint, reasoning = self._constraint(request, calls), self._reasoning
        if constraint is None or constraint.optional:
            return prompt, constraint
        if reasoning and ReplyParser(self._tokenizer, prompt.ids, reasoning).is_reasoning:
            return prompt, constraint._replace(after=reasoning.end)
        # The model writes better JSON where it expects some.
        lead = (calls and calls.start) or (reasoning and reasoning.answer_start)
        if lead and not prompt.images:
            prompt = Prompt([*prompt.ids, *self._prompter.raw(lead, add_special_tokens=False).ids])
        return prompt, constraint

    def _constraint(self, request: ChatRequest, calls: CallFormat | None) -> Constraint | None:
        format, choice = request.response_format, request.tool_choice
        if (format.type == "json_schema") != (format.json_schema is not None):
            raise ApiError(400, 'the type "json_schema" goes with a json_schema, and no other', "response_format")
        functions = [tool.function for tool in request.tools if choice != "none"]
        if isinstance(choice, ToolChoice):
            functions = [function for function in functions if function.name == choice.function.name]
        if choice not in ("auto", "none"):
            if not functions:
                raise ApiError(400, "tool_choice asks for a function that is not among the tools", "tool_choice")
            return Constraint("call", self.grammars.for_calls({each.name: each.parameters for each in functions}))
        if format.type != "text":
            if functions:
                raise ApiError(400, 'with a response_format, tool_choice cannot be "auto"', "response_format")
            schema = format.json_schema.json_schema if format.json_schema else {"type": "object"}
            return Constraint("content", self.grammars.for_json(schema))
        if not any(function.strict for function in functions):
            return None
        if not (calls and calls.start):
            raise ApiError(400, 'for this model, a strict function needs tool_choice "required"', "tools")
        schemas = {each.name: each.parameters if each.strict else {"type": "object"} for each in functions}
        return Constraint("call", self.grammars.for_calls(schemas), calls.start, optional=True)

    def _rules(self, request: GenerationRequest, alternatives: int | None) -> Rules:
        bias = {int(token): value for token, value in request.logit_bias.items()}
        if max(bias, default=0) >= self._vocabulary:
            raise ApiError(400, f"token ids end at {self._vocabulary - 1}", "logit_bias")
        if alternatives is not None:
            _ = self.grammars.vocabulary  # it gives the tokens' bytes, or refuses
        stop = [request.stop] if isinstance(request.stop, str) else request.stop
        one_call = isinstance(request, ChatRequest) and not request.parallel_tool_calls
        return Rules(
            self._end_tokens, self._settings.suppress_tokens or (), stop, bias, alternatives, one_call, self._processors
        )

    def _processors(self, prompt_length: int) -> list[Any]:
        """For those of the model's own settings that the engine's sampler lacks."""
        settings, ends, device = self._settings, self._end_tokens, str(self.runner.device)
        least = max(
            settings.min_length or 0, (settings.min_new_tokens and prompt_length + settings.min_new_tokens) or 0
        )
        kinds: list[tuple[Any, ...]] = [
            (transformers.SequenceBiasLogitsProcessor, settings.sequence_bias),
            (transformers.NoRepeatNGramLogitsProcessor, settings.no_repeat_ngram_size),
            (transformers.NoBadWordsLogitsProcessor, settings.bad_words_ids, ends),
            (transformers.MinLengthLogitsProcessor, ends and least, ends, device),
            (transformers.SuppressTokensAtBeginLogitsProcessor, settings.begin_suppress_tokens, prompt_length, device),
        ]
        return [kind(setting, *more) for kind, setting, *more in kinds if setting]

    def _samplers(self, request: GenerationRequest, prompt: Prompt) -> list[Any]:
        values: dict[str, Any] = {}
        for name, default in _DEFAULTS.items():
            given = (getattr(request, name), getattr(self._settings, name, None), default)
            values[name] = max(next(value for value in given if value is not None), 0)
        values["temperature"] *= values["temperature"] >= _COLDEST
        sampling = Sampling(**values, **request.model_dump(include={"presence_penalty", "frequency_penalty"}))
        seeds = random.Random(secrets.randbits(64) if request.seed is None else str(request.seed))
        return [self.runner.sampler(sampling, prompt.ids, seeds.getrandbits(64)) for _ in range(request.n)]

    def _check_characters(self, count: int) -> None:
        """Spares tokenizing what cannot fit."""
        if count > self.context * self._longest_token:
            raise self._too_long(f"the prompt has {count} characters")

    def _limit(self, prompt: Prompt, wanted: int | None) -> int:
        if not prompt.ids:
            raise ApiError(400, "the prompt is empty", "prompt")
        if not prompt.images and not 0 <= min(prompt.ids) <= max(prompt.ids) < self._vocabulary:
            raise ApiError(400, f"the model's token ids are from 0 to {self._vocabulary - 1}", "prompt")
        room = self.context - len(prompt.ids)
        if room < (wanted or 1):
            raise self._too_long(f"the prompt has {len(prompt.ids)} tokens, and the answer may take {wanted or 1}")
        return wanted or room

    def _too_long(self, problem: str) -> ApiError:
        message = f"{problem}, but the maximum context length is {self.context} tokens"
        return ApiError(400, message, "messages", "context_length_exceeded")
