"""A stand-in for a notebook's kernel."""

import linecache
import sys
from types import ModuleType


class Notebook:
    """Runs cells as IPython does: in a `__main__` that has no file, with each cell's text in `linecache`."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
        self.names = vars(sys.modules["__main__"])
        self.names["_ih"] = []

    def __call__(self, cell, keeps_source=True):
        file = f"<cell {len(self.names['_ih'])} of {id(self)}>"
        self.names["_ih"].append(cell if keeps_source else "")
        if keeps_source:
            self.monkeypatch.setitem(linecache.cache, file, (len(cell), None, cell.splitlines(True), file))
        exec(compile(cell, file, "exec"), self.names)
