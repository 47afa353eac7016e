"""Times `packweight serve` on loopback beside `model.generate`, or soaks it with mixed requests.

python benchmarks/serving.py model.gguf
python benchmarks/serving.py model.gguf --soak 1000
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import packweight as pw

NEW_TOKENS, CLIENTS, LONG_PROMPT = 48, 8, 2000
_WORDS = ("river", "stone", "light", "house", "north", "paper", "green", "music", "table", "cloud", "horse", "glass")


@contextlib.contextmanager
def serving(source: str) -> Iterator[tuple[int, int]]:
    """Yields the port and the process id."""
    command = [sys.executable, "-m", "packweight", "serve", source, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = next(filter(None, (re.search(r":(\d+)/v1", line) for line in server.stderr or ())), None)
            if found is None:
                raise SystemExit("the server did not start")
            yield int(found[1]), server.pid
        finally:
            server.terminate()


@contextlib.contextmanager
def posting(port: int, body: Any) -> Iterator[http.client.HTTPConnection]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", body if isinstance(body, bytes) else json.dumps(body))
        yield connection


def question(words: int, chance: random.Random) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Write a long story about these: {' '.join(chance.choices(_WORDS, k=words))}"}]


def stream(port: int, messages: Any, ends: list[int], tokens: int = NEW_TOKENS) -> tuple[float, int, str]:
    """The seconds to the first token, the number of tokens, and the text."""
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "logit_bias": dict.fromkeys(ends, -100)}
    start, first, text, count = time.perf_counter(), 0.0, "", 0
    with posting(port, body | {"stream": True, "stream_options": {"include_usage": True}}) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                text += "".join(choice["delta"].get("content", "") for choice in chunk["choices"])
                first = first or (text and time.perf_counter() - start) or 0.0
                count = chunk.get("usage", {}).get("completion_tokens", count)
    return first, count, text


def measure(source: str, port: int, rounds: int) -> None:
    """Each rate is of whole calls, short prompts included."""
    model, tokenizer, chance = pw.from_pretrained(source), pw.load_tokenizer(source), random.Random(0)
    ends = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()

    def alone(messages: Any) -> str:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)
        return tokenizer.decode(ids[0, -NEW_TOKENS:], skip_special_tokens=True)

    def rate(work: Any, *questions: Any) -> tuple[float, list[Any]]:
        time.sleep(0.3)  # for the other side's threads to fall asleep
        start = time.perf_counter()
        results = list(pool.map(work, questions)) if len(questions) > 1 else [work(*questions)]
        return len(questions) * NEW_TOKENS / (time.perf_counter() - start), results

    def served(messages: Any) -> str:
        return stream(port, messages, ends)[2]

    rows, same = [], 0
    with ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(1 + rounds):
            asked = question(4, chance)
            (base, expected), (one, got) = rate(alone, asked), rate(served, asked)
            many, _ = rate(served, *(question(4, chance) for _ in range(CLIENTS)))
            rows.append((base, one / base, many / base))
            same += got == expected
    base, one, many = map(statistics.median, zip(*rows[1:], strict=True))
    print(f"generate: {base:.1f} tokens/s; the same text in {same} of {len(rows)} rounds")
    print(f"1 client: {one:.2f}x that (target 0.95x); {CLIENTS} clients: {many:.2f}x in total (target 2.2x)")
    turns = question(LONG_PROMPT, chance)
    first, _, answer = stream(port, turns, ends, 16)
    second, _, _ = stream(port, [*turns, {"role": "assistant", "content": answer}, *question(4, chance)], ends, 4)
    print(f"first token: {first:.2f} s, and {second:.2f} s in the second turn: {first / second:.0f}x (target 10x)")


def mixed_request(port: int, seed: int) -> str:
    """What came of it."""
    chance = random.Random(seed)
    kind = chance.choices(["plain", "stream", "schema", "malformed", "dropped"], [4, 3, 1, 1, 1])[0]
    body: Any = {"messages": question(chance.randrange(1, 40), chance), "max_tokens": chance.randrange(1, 8)}
    body |= {"stream": kind == "stream" or (kind == "dropped" and seed % 2 == 0), "n": chance.choice([1, 1, 1, 2])}
    body |= {"schema": {"response_format": {"type": "json_object"}}, "dropped": {"max_tokens": 1000}}.get(kind, {})
    if kind == "malformed":
        body = chance.choice([json.dumps(body).encode()[:-9], body | {"n": 0}, body | {"max_tokens": 10**9}])
    with posting(port, body) as connection:
        if kind == "dropped":
            time.sleep(chance.random() / 2)
            return kind
        response = connection.getresponse()
        is_whole = re.search(rb'"finish_reason": ?"(stop|length)"|"error"', response.read())
        return f"{kind}: {response.status}" + ("" if is_whole else " without an end")


def soak(port: int, pid: int, count: int) -> None:
    outcomes: Counter[str] = Counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for done, outcome in enumerate(pool.map(lambda seed: mixed_request(port, seed), range(count)), 1):
            outcomes[outcome] += 1
            if done % max(count // 5, 1) == 0:
                resident = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
                print(f"after {done} requests: {int(resident) / 1000:.0f} MB resident", flush=True)
    print(dict(sorted(outcomes.items())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a chat model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int, metavar="REQUESTS", help="send this many instead, and watch memory (Linux)")
    options = parser.parse_args()
    with serving(options.source) as (port, pid):
        if options.soak:
            soak(port, pid, options.soak)
        else:
            measure(options.source, port, options.rounds)


if __name__ == "__main__":
    main()
