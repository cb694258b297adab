"""Imports point one way."""

import ast

from tests.support import ROOT

# Each may import those after it, and its own line.
LAYERS = [
    {"__init__", "__main__", "api", "cli", "estimator"},
    {"commands"},
    {"tasks"},
    {"runs"},
    {"arguments", "flags", "recipes"},
    {"training"},
    {"inference"},
    {"convert"},
    {"hub"},
    {"data"},
    {"files"},
    {"devices", "errors", "imports", "keywords", "progress", "wording"},
    {"model"},
]
PACKAGE = ROOT / "bert_hf"


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    upward = [
        (str(path.relative_to(PACKAGE)), name)
        for path in PACKAGE.rglob("*.py")
        for name in imported(path)
        if name.startswith("bert_hf.")
        and depth[name.split(".")[1]] < depth[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_only_the_commands_and_the_registry_name_a_task():
    naming = {
        str(path.relative_to(PACKAGE).parent)
        for path in PACKAGE.rglob("*.py")
        if any(
            name.startswith(("bert_hf.tasks.pretraining", "bert_hf.tasks.classification", "bert_hf.tasks.tagging"))
            for name in imported(path)
        )
    }
    assert naming == {"commands", "tasks", "tasks/pretraining", "tasks/classification", "tasks/tagging"}


def test_every_public_name_loads_and_has_a_docstring():
    import bert_hf

    assert [
        name
        for name in bert_hf.__all__
        if not getattr(bert_hf, name).__dict__.get("__doc__", getattr(bert_hf, name).__doc__)
    ] == []
