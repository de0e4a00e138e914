"""No setting does nothing: some code reads each one by its name. Checking, copying and comparing it do not count."""

import ast
from pathlib import Path

import avdialog
from avdialog.config.load import inner_block
from avdialog.config.settings import Block, Settings


def settings_of(block, key):
    """Each setting's name, with its block's key and the names of that block's classes."""
    classes = tuple(each.__name__ for each in block.__mro__ if issubclass(each, Block) and each is not Block)
    for name, field in block.model_fields.items():
        inner, _ = inner_block(field.annotation)
        if inner is None:
            yield name, key, classes
        elif name != "mixture":  # which has the settings of `dataset`
            yield from settings_of(inner, name)


def pieces_of_source():
    """The package's files. That of the settings names every block, so each of its classes stands alone."""
    for path in Path(avdialog.__file__).parent.rglob("*.py"):
        module = ast.parse(path.read_text("utf-8"))
        classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
        if any(node.name == "Settings" for node in classes):
            yield from classes
        elif "migrate" not in (path.stem, path.parent.name):
            yield module


def nodes_outside_validators(node):
    if any("model_validator" in ast.unparse(decorator) for decorator in getattr(node, "decorator_list", [])):
        return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from nodes_outside_validators(child)


def test_each_setting_is_read_in_a_file_that_names_its_block():
    unread = set(settings_of(Settings, "settings"))
    for piece in pieces_of_source():
        nodes = list(nodes_outside_validators(piece))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        if any(isinstance(node, ast.Constant) and node.value == "_options" for node in nodes):
            attributes |= {"kind_options", "selector_options", "gnn_options"}  # read as f"{name}_options"
        names = attributes | {node.id for node in nodes if isinstance(node, ast.Name)} | {getattr(piece, "name", "")}
        for name, key, classes in list(unread):
            if name in attributes and names & {key, *classes}:
                unread.remove((name, key, classes))
    assert sorted(f"{key}.{name}" for name, key, _ in unread) == []
