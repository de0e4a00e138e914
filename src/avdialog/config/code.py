"""A fingerprint of a plugin's code, to notice when it has changed."""

import ast
import inspect

from avdialog.config.plugins import plugin
from avdialog.files.formats import fingerprint

LIBRARIES = ("avdialog.", "torch.", "transformers.")  # a run records their versions instead


def code_fingerprint(path: str) -> str | None:
    """A hash of the function or class at a dotted path, and of all that it uses from its own file.

    Comments, and other ideas in the same file, do not count. Code with no source file has no fingerprint.
    """
    if path.startswith(LIBRARIES):
        return None
    found = plugin(path, path)
    name = getattr(found, "__qualname__", path.replace(":", ".").rpartition(".")[2]).partition(".")[0]
    try:
        statements = ast.parse(inspect.getsource(inspect.getmodule(found))).body  # type: ignore[arg-type]
    except (OSError, TypeError, SyntaxError):
        return None

    used: set[str] = set()
    waiting = {name}
    code = []
    while waiting:
        name = min(waiting)
        used.add(name)
        for statement in statements:
            if name in _defined_by(statement):
                code.append(ast.unparse(statement))
                waiting |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        waiting -= used
    return fingerprint(code, 8)


def _defined_by(statement: ast.stmt) -> set[str]:
    """The names that a statement at the top of a file defines."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}
