"""`generate` with the engine's own loop, against transformers' loop over the ordinary modules."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from engine_models import WITHOUT_HEAD, ordinary, packed_model
from support import relative_error
from tiny_models import IDS, character_tokenizer
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList, StopStringCriteria

import packweight as pw
from packweight.architectures.families import FAMILIES
from packweight.models.continuation import Continuation

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

PADDED = {"input_ids": IDS, "attention_mask": torch.tensor([[0] * 4 + [1] * 5, [1] * 9])}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def check_same(model, *args, **options):
    options = {"max_new_tokens": 8} | options
    got, expected = model.generate(*args, **options), ordinary(model.generate, *args, **options)
    if "output_logits" in options:
        assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < 3e-3
    assert torch.equal(getattr(got, "sequences", got), getattr(expected, "sequences", expected))
    return got


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in WITHOUT_HEAD])
def test_every_family(family, choices):
    model = packed_model(family)
    output = model.generate(**PADDED, **LOGITS, max_new_tokens=8, eos_token_id=96)
    logits, mask = torch.stack(output.logits, 1), torch.nn.functional.pad(PADDED["attention_mask"], (0, 8), value=1)
    assert torch.equal(output.sequences[:, 9:], logits.argmax(-1))
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = ordinary(model, output.sequences, attention_mask=mask, position_ids=positions).logits[:, 8:-1]
    assert relative_error(logits, expected) < 3e-3
    assert len(choices) == 16


SERVED = [
    {},
    {"repetition_penalty": 1.5},
    {"suppress_tokens": list(range(40, 96)), "begin_suppress_tokens": list(range(30))},
    {"eos_token_id": list(range(20, 50))},
    {"eos_token_id": list(range(20, 90)), "min_length": 13},
    {"eos_token_id": None, "max_time": 100.0},
    {"do_sample": True, "top_k": 1, "num_return_sequences": 3},
    {"stopping_criteria": StoppingCriteriaList([lambda ids, scores: ids[:, -1] % 3 == 0])},
]


@pytest.mark.parametrize("options", SERVED, ids=lambda options: ",".join(options))
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_settings_that_the_engine_serves(family, options, choices):
    model = packed_model(family)
    check_same(model, **PADDED, **options)
    check_same(model, IDS[:1], **options)
    assert choices


LEFT_TO_TRANSFORMERS = [
    {"num_beams": 3},
    {"no_repeat_ngram_size": 1},
    {"logits_processor": LogitsProcessorList([lambda ids, scores: -scores])},
    {"return_dict_in_generate": True, "output_scores": True},
    {"use_cache": False},
    {"prompt_lookup_num_tokens": 3},
]


@pytest.mark.parametrize("options", LEFT_TO_TRANSFORMERS, ids=lambda options: ",".join(options))
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoehybrid"])
def test_other_settings_get_transformers_loop_over_the_step(family, options, choices, steps):
    goes_back = "prompt_lookup_num_tokens" in options and family == "granitemoehybrid"
    if goes_back and not hasattr(DynamicCache, "get_recurrent_states_to_keep"):
        pytest.skip("this transformers cannot take back a recurrent state")
    check_same(packed_model(family), IDS[:1].repeat(1, 2), **options)
    assert bool(steps) != goes_back and not choices


def test_padding_does_not_run_and_ended_sequences_leave(steps):
    model = packed_model()
    first = int(model.generate(**PADDED, max_new_tokens=1)[0, -1])
    steps.clear()
    model.generate(**PADDED, max_new_tokens=3, eos_token_id=first)
    assert steps == [[5, 9], [1], [1]]


def test_several_answers_share_their_prompt(steps):
    answers = packed_model().generate(IDS[:1], max_new_tokens=6, do_sample=True, num_return_sequences=3)
    assert steps[0] == [9] and len(answers.unique(dim=0)) == 3


def test_sampled_tokens_have_transformers_distribution():
    model, count = packed_model(), 2000
    options = {"do_sample": True, "temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.1, "max_new_tokens": 1}
    scores = ordinary(model.generate, IDS[:1], return_dict_in_generate=True, output_scores=True, **options).scores
    expected = count * scores[0][0].softmax(-1)
    counts = model.generate(IDS[:1], num_return_sequences=count, **options)[:, -1].bincount(minlength=96)
    assert not counts[expected == 0].any()
    assert ((counts - expected).square() / expected)[expected > 0].sum() < 35  # chi-squared, at most 11 degrees


def test_torchs_seed_repeats_a_sample():
    model = packed_model()

    def sample(seed):
        torch.manual_seed(seed)
        return model.generate(IDS, do_sample=True, max_new_tokens=8).tolist()

    assert sample(1) == sample(1) != sample(2)


def test_a_streamer_sees_what_transformers_would_show_it(choices):
    class Recorder(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    model, ours, theirs = packed_model(), Recorder(), Recorder()
    model.generate(IDS, max_new_tokens=4, streamer=ours)
    ordinary(model.generate, IDS, max_new_tokens=4, streamer=theirs)
    assert ours == theirs and choices


def test_stop_strings(choices):
    model, tokenizer = packed_model(), character_tokenizer()
    stop = tokenizer.decode(model.generate(IDS[:1], max_new_tokens=4)[0, -2:])
    choices.clear()
    assert check_same(model, IDS[:1], stop_strings=[stop], tokenizer=tokenizer).shape[1] <= 13
    assert choices


def test_a_generation_config_and_embeddings(choices):
    model = packed_model("qwen3_5_text")
    config = GenerationConfig(max_new_tokens=5, repetition_penalty=1.3, pad_token_id=0)
    assert torch.equal(model.generate(IDS, config), ordinary(model.generate, IDS, config))
    check_same(model, inputs_embeds=model.model.embed_tokens(IDS), attention_mask=PADDED["attention_mask"], **LOGITS)
    assert len(choices) > 2 * 5


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "deepseek_v3"])
@pytest.mark.parametrize("only_new_ids", [False, True])
def test_the_returned_cache_serves_either_path(family, only_new_ids):
    model = packed_model(family)
    first = model.generate(**PADDED, max_new_tokens=3, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, IDS], 1)
    mask = torch.cat([PADDED["attention_mask"], torch.ones(2, 12, dtype=torch.long)], 1)
    options = {"attention_mask": mask, "max_new_tokens": 3, **LOGITS}
    expected = torch.stack(ordinary(model.generate, ids, **options).logits)
    ids, cache = ids[:, 11:] if only_new_ids else ids, first.past_key_values
    for run in (lambda **more: ordinary(model.generate, ids, **more), lambda **more: model.generate(ids, **more)):
        output = run(past_key_values=copy.deepcopy(cache), **options)
        assert relative_error(torch.stack(output.logits), expected) < 3e-3


@pytest.mark.parametrize(("family", "reused"), [("gemma2", 598), ("qwen3_5_text", 536)])
def test_a_chat_that_drops_the_end_of_its_prompt_keeps_the_rest(family, reused):
    model, ids = packed_model(family), torch.randint(3, 96, (1, 600))
    continuation = Continuation(model)
    continuation.generate(ids, max_new_tokens=300, min_new_tokens=300)
    ids = torch.cat([ids[:, :-2], ids[:, -2:-1] - 1, IDS[:1]], 1)
    new = continuation.generate(ids, max_new_tokens=4)
    assert continuation.reused == reused
    assert torch.equal(new, ordinary(model.generate, ids, max_new_tokens=4)[:, ids.shape[1] :])


def test_a_cache_with_a_window_that_the_layers_lack():
    check_same(packed_model(sliding_window=4), IDS, **LOGITS)


@pytest.mark.parametrize(("new_tokens", "served"), [(4, True), (20, False)])
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_changes_with_the_length(kind, new_tokens, served, choices):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": 16, "short_factor": [1.5] * 8, "long_factor": [5.0] * 8}
    model = packed_model(rope_parameters=rope, max_position_embeddings=64 if kind == "longrope" else 16)
    model(IDS.repeat(1, 4))
    check_same(model, IDS, max_new_tokens=new_tokens, min_new_tokens=new_tokens, **LOGITS)
    assert bool(choices) == served


@pytest.mark.parametrize("name", ["", "model", "lm_head", "model.embed_tokens", "model.rotary_emb"])
def test_hooks_around_the_layers_run_at_every_token(name):
    model, calls = packed_model(), []
    model.get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    model.generate(IDS, max_new_tokens=3, min_new_tokens=3)
    assert len(calls) == 3


def test_a_token_without_an_embedding_raises():
    with pytest.raises(pw.PackweightError, match="index 96"):
        packed_model().generate(torch.tensor([[3, 96]]), max_new_tokens=2)


def test_generate_behaves_as_a_bound_method(choices):
    model = packed_model()
    expected = model.generate(IDS, max_new_tokens=4)
    assert inspect.signature(model.generate) == inspect.signature(type(model).generate.__get__(model))
    for make in (copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))):
        choices.clear()
        generate = make(model).generate  # nothing else holds the copy
        assert torch.equal(generate(IDS, max_new_tokens=4), expected) and choices
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight.parts[0].rows)
    gc.disable()
    try:
        del model, generate
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_criterion_may_read_the_cache(family, choices):
    model, lengths = packed_model(family), []
    cache = DynamicCache(config=model.config)

    def never(ids, scores):
        lengths.append(copy.deepcopy(cache).get_seq_length())
        return torch.zeros(len(ids), dtype=torch.bool)

    options = PADDED | LOGITS | {"max_new_tokens": 6, "eos_token_id": 96}
    got = model.generate(**options, past_key_values=cache, stopping_criteria=[never])
    assert (lengths, len(choices)) == (list(range(9, 15)), 12)
    assert relative_error(torch.stack(got.logits), torch.stack(ordinary(model.generate, **options).logits)) < 3e-3


def test_a_given_criterion_takes_the_place_of_the_stop_strings():
    model, tokenizer = packed_model("llama"), character_tokenizer()
    first = tokenizer.decode(model.generate(IDS[:1], max_new_tokens=1)[0, -1:])
    options = {"stop_strings": [first], "stopping_criteria": [StopStringCriteria(tokenizer, ["unlikely"])]}
    assert check_same(model, IDS[:1], tokenizer=tokenizer, **options).shape[1] > 10


def test_padded_embeddings_with_a_penalty():
    model = packed_model("llama")
    embeddings = model.get_input_embeddings()(IDS)
    check_same(model, inputs_embeds=embeddings, attention_mask=PADDED["attention_mask"], repetition_penalty=0.3)


def test_suppressed_tokens_may_be_floats():
    check_same(packed_model("llama"), IDS, suppress_tokens=[3.0])


def test_a_replaced_method_of_the_loop_is_called():
    model, calls = packed_model("llama"), []
    update = model._update_model_kwargs_for_generation
    model._update_model_kwargs_for_generation = lambda *args, **options: calls.append(1) or update(*args, **options)
    model.generate(IDS, max_new_tokens=3, min_new_tokens=3)
    assert len(calls) == 3


def test_a_replaced_class_is_followed():
    model = packed_model("llama")
    assert model.generate.__doc__ == type(model).generate.__doc__
    for module, name in ((model, "generate"), (model.model, "forward")):
        module.__class__ = type("Subclass", (type(module),), {name: lambda self, ids: "its own"})
        assert getattr(module, name)(IDS) == getattr(copy.deepcopy(module), name)(IDS) == "its own"
