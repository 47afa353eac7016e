import json
import tracemalloc

import pytest

from packweight import PackweightError
from packweight.quantizer.calibration.documents import read_documents

CHAT = [{"role": "user", "content": "Why\u2028so?"}, {"role": "assistant", "content": "Because."}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("repeats", [1, 500])
def test_each_form_of_record_gives_its_text_or_chat(tmp_path, encoding, repeats):
    shared = [{"from": "human", "value": CHAT[0]["content"]}, {"from": "gpt", "value": "Because."}]
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]
    records = ["東京", {"text": "東京", "id": 3}, CHAT, {"messages": CHAT}, {"conversations": shared}, in_parts]
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\r\n\r\n" for record in records)
    (path := tmp_path / "x.JSONL").write_bytes((lines * repeats).encode(encoding))
    documents = read_documents(path, 7, 1000)
    assert documents[:6] == ["東京", "東京", CHAT, CHAT, CHAT, CHAT]
    assert all(document in ("東京", CHAT) for document in documents)


def test_half_of_a_surrogate_pair_is_replaced(tmp_path):
    (path := tmp_path / "x.jsonl").write_text(r'{"text": "whole \ud83d\ude42, cut \ud83d"}')
    assert read_documents(path, 4, 1000) == ["whole 🙂, cut ?"]


@pytest.mark.parametrize("line", ['{"text": 3}', '{"prompt": "a"}', '{"messages": [{"role": "user"}]}', "[", "[]", "7"])
def test_a_line_that_is_neither_is_shown(tmp_path, line):
    (path := tmp_path / "x.jsonl").write_text(f'"fine"\n{line}\n')
    with pytest.raises(PackweightError, match=r"x\.jsonl") as raised:
        read_documents(path, 4, 1000)
    assert str(raised.value).endswith(line)


@pytest.mark.parametrize(("name", "form"), [("x.txt", "{}"), ("x.jsonl", '"{}"\n')])
def test_a_large_file_is_sampled_from_all_over_without_being_read(tmp_path, name, form):
    (path := tmp_path / name).write_text("".join(form.format(sign * 99) * 3001 for sign in "aé東🙂"), encoding="utf-8")
    tracemalloc.start()
    documents = read_documents(path, 23, 500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert set("".join(documents)) == set("aé東🙂")
    assert peak < path.stat().st_size / 10
