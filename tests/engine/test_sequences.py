"""Ragged batches, forks and rollbacks give what one plain run of each sequence gives."""

import signal

import pytest
import torch
from engine_models import Driver

import packweight as pw

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings("ignore::UserWarning")]

KINDS = ["mixtral", "qwen3_5_text", "lfm2", "granitemoehybrid", "deepseek_v3", "gemma3n_text", "gemma4_text"]


@pytest.mark.parametrize("family", KINDS)
def test_sequences_join_leave_fork_and_go_back(family):
    Driver(family).shuffle(8, [1, 1, 2, 7, 19])


@pytest.mark.parametrize(("family", "reached"), [("llama", 38), ("mistral", 38), ("qwen3_5_text", 30)])
def test_a_chat_goes_back_to_its_last_prompt(family, reached):
    driver = Driver(family)
    sequence = driver.new()
    for count in (30, 10, *[1] * 600):
        driver.feed({sequence: count}, check=False)
    assert sequence.reachable(40) == 40
    sequence.roll_back(38)
    assert sequence.length == reached
    driver.feed({sequence: 3})


def test_a_window_holds_a_bounded_number_of_rows():
    driver = Driver("mistral")
    sequence = driver.new()
    for _ in range(20):
        driver.feed({sequence: 50}, check=False)
    driver.feed({sequence: 1})
    assert max(state.capacity for state in sequence.states.values()) < 350


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_long_attention_is_split_among_any_number_of_threads(threads):
    driver, before = Driver("gpt_oss", sliding_window=400), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        sequence = driver.new()
        driver.feed({sequence: 700}, check=False)
        driver.feed({sequence: 1})
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_an_interrupted_step_adds_nothing():
    driver = Driver("qwen3_5_text")
    sequence = driver.new()
    driver.feed({sequence: 9})
    many = [3] * 50_000
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            driver.engine.logits([sequence], [many], [many])
    finally:
        signal.signal(signal.SIGALRM, before)
    assert sequence.length == 9
    driver.feed({sequence: 2})


def test_steps_that_do_not_fit_are_refused():
    driver, other = Driver("llama"), Driver("lfm2")
    sequence = driver.new()
    for sequences, tokens in (([other.new()], [[3]]), ([sequence], [[96]]), ([sequence] * 2, [[3], [3]])):
        with pytest.raises(pw.PackweightError):
            driver.engine.logits(sequences, tokens, tokens)
    assert sequence.length == 0
