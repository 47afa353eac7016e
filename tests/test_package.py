import ast
from pathlib import Path

import packweight as pw


def test_type_checkers_see_every_public_name():
    imports = [node for node in ast.walk(ast.parse(Path(pw.__file__).read_text())) if isinstance(node, ast.ImportFrom)]
    assert {alias.asname for node in imports for alias in node.names} == {
        *pw.__all__,
        None,
        "__version__",
        "_registration",
    }
