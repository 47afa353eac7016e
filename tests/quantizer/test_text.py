import pytest

from packweight import PackweightError
from packweight.quantizer.text import read_text

TEXT = "Straße, 東京 and 🙂\n\nA second paragraph.\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, mark, ending):
    (tmp_path / "text").write_bytes((mark + TEXT.replace("\n", ending)).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"caf\xe9 au lait", "save it as UTF-8"),
        (b" \r\n", "empty"),
        (b"GGUF\x03\0\0\0", "not text"),
        (None, "cannot read"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, data, message):
    if data is not None:
        (tmp_path / "sample").write_bytes(data)
    with pytest.raises(PackweightError, match=message) as raised:
        read_text(tmp_path / "sample")
    assert "sample" in str(raised.value)
