"""Keys of our own, which hold as JSON what llama.cpp's keys leave out or state differently.

    {"version": 1, "keys": {llama.cpp's keys as they were written}, "values": {name: the source's value}}

Tools that edit a file know only llama.cpp's keys. The copy of those shows what was edited, so that the edit wins.
"""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packweight.architectures.record import Values
from packweight.checkpoints.gguf.header import MAGIC, parse_header
from packweight.checkpoints.gguf.values import pack_string, pack_value
from packweight.errors import PackweightError

_VERSION = 1


@dataclass
class Overrides:
    keys: Values
    values: Values

    @classmethod
    def read(cls, metadata: Values, key: str) -> "Overrides":
        try:
            stored = json.loads(metadata[key])
            version = stored["version"]
            if version == _VERSION:
                return cls({**stored["keys"]}, {**stored["values"]})
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise PackweightError(f"the key {key} is damaged ({error!r:.100})") from error
        raise PackweightError(f"the key {key} has version {version!r:.20}, which needs a newer packweight")

    def to_json(self) -> str:
        stored = {"version": _VERSION, "keys": self.keys, "values": self.values}
        return json.dumps(stored, ensure_ascii=False, separators=(",", ":"))

    def still_valid(self, keys: Values, read: Callable[[Values], Values]) -> Values:
        """The values, less those that an edit to `keys` has changed. `read` gives the values that keys state."""
        if keys == self.keys:
            return self.values
        before, now = read(self.keys), read(keys)
        return {name: value for name, value in self.values.items() if before.get(name) == now.get(name)}


def as_read(keys: Values) -> Values:
    """Planned keys as a reader of the file will find them: unpacked, and with floats rounded. Lists stay as given."""
    items = [pack_string(key) + pack_value(value) for key, value in keys.items() if not isinstance(value, list)]
    header: Any = b"".join([MAGIC, struct.pack("<IQQ", 3, 0, len(items)), *items])
    return keys | parse_header(Path("the planned file"), header).metadata
