"""Whatever shares a batch or a cache, each job gets the logits that it would get alone."""

import random
import threading

import pytest
import torch
from engine_models import ordinary, packed_model
from support import relative_error

import packweight as pw
from packweight.chat.prompts import Prompt
from packweight.server import scheduler as scheduling
from packweight.server.runners import runner_for
from packweight.server.scheduler import Scheduler

pytestmark = pytest.mark.usefixtures("no_gradients")


class Job:
    """It goes on with given tokens, and keeps the logits."""

    def __init__(self, prompt, answer=(5, 6, 7)):
        self.prompt, self.tokens, self.answer = Prompt(prompt), list(prompt), list(answer)
        self.cancelled, self.reused, self.logits, self.error, self.done = False, None, [], None, threading.Event()

    def advance(self, logits):
        self.tokens.append(self.answer[len(self.logits)])
        self.logits.append(logits.clone())
        if len(self.logits) == len(self.answer):
            self.done.set()
        return not self.done.is_set()

    def fail(self, error):
        self.error = error
        self.done.set()

    def check(self, model):
        expected = ordinary(model, torch.tensor([self.tokens[:-1]])).logits[0, -len(self.answer) :]
        assert self.error is None and relative_error(torch.cat(self.logits), expected) < 0.05


def tokens(count, seed):
    return random.Random(seed).choices(range(3, 90), k=count)


@pytest.fixture
def start():
    schedulers = []

    def start(runner, parallel=4, cache_bytes=1 << 30):
        schedulers.append(scheduler := Scheduler(runner, parallel, cache_bytes))

        def run(*jobs):
            scheduler.submit(list(jobs))
            assert all(job.done.wait(120) for job in jobs)
            return jobs

        return run

    yield start
    for scheduler in schedulers:
        scheduler.stop()


@pytest.mark.parametrize(
    ("family", "fused"), [("llama", True), ("gemma3_text", True), ("qwen3_5_text", True), ("llama", False)]
)
def test_conversations_and_system_prompts_are_taken_up(family, fused, start):
    model, system = packed_model(family), tokens(70, 0)
    with pw.fused_step(fused):
        run = start(runner := runner_for(model, 512))
    assert ("batch" in runner.path) == fused
    first, second = (run(Job(system + tokens(40, seed)))[0] for seed in (1, 2))
    together = run(*(Job(system + tokens(40, seed)) for seed in (3, 4, 4)))
    (next_turn,) = run(Job(first.tokens + tokens(9, 5)))
    (other,) = run(Job(tokens(50, 6)))
    for job in (first, second, *together, next_turn, other):
        job.check(model)
    assert first.reused == 0 and min(job.reused for job in together) >= 70
    assert next_turn.reused == len(first.tokens) - 1 and other.reused < 3


def test_a_long_prompt_is_fed_in_pieces_while_others_flow(start, steps):
    run = start(runner_for(model := packed_model("llama", max_position_embeddings=1024), 1024))
    flowing, long = run(Job(tokens(5, 0), tokens(30, 1)), Job(tokens(600, 2)))
    assert [1, 64] in steps and all(len(counts) == 2 for counts in steps[:6])
    for job in (flowing, long):
        job.check(model)


def test_caches_stay_within_their_memory(start, steps, monkeypatch):
    monkeypatch.setattr(scheduling, "_HEADROOM", 0)
    runner = runner_for(model := packed_model("llama"), 512)
    monkeypatch.setattr(runner, "nbytes", lambda length: length)
    lengths, step = [], runner.step
    runner.step = lambda states, *more: lengths.append(sum(each.length for each in states)) or step(states, *more)
    jobs = start(runner, cache_bytes=100)(*(Job(tokens(20, seed), tokens(50, seed)) for seed in range(3)))
    assert max(lengths) <= 100 and max(map(len, steps)) == 3 and max(map(max, steps)) > 20
    for job in jobs:
        job.check(model)


@pytest.mark.parametrize(("family", "fused"), [("qwen3_5_text", True), ("llama", False)])
def test_a_job_that_fails_harms_no_other(family, fused, start):
    model = packed_model(family)
    with pw.fused_step(fused):
        run = start(runner_for(model, 512))
    good, bad_step, bad_choice = Job(tokens(9, 0), tokens(9, 1)), Job(tokens(9, 2), [4, 4, 10**6, 4]), Job([5], [])
    run(good, bad_step, bad_choice)
    assert bad_step.error is not None and isinstance(bad_choice.error, IndexError)
    good.check(model)


def test_a_short_request_takes_no_more_room_than_its_own_from_a_long_one(start):
    runner = runner_for(model := packed_model("llama", max_position_embeddings=2048), 2048)
    run, system = start(runner, cache_bytes=runner.nbytes(2000)), tokens(40, 0)
    (long,) = run(Job(system + tokens(1100, 1)))
    (short,) = run(Job(system + tokens(9, 2)))
    (next_turn,) = run(Job(long.tokens + tokens(9, 3)))
    short.check(model)
    assert (short.reused, next_turn.reused) == (40, len(long.tokens) - 1)
