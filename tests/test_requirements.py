"""pyproject.toml against what the package imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bert_hf.model.configuration_bert_hf import LEAST_TRANSFORMERS

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
FOR_USERS = [Requirement(line) for line in PROJECT["dependencies"] + EXTRAS["onnx"]]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_every_imported_package_is_declared():
    imported = {name.partition(".")[0] for path in ROOT.glob("bert_hf/**/*.py") for name in imported_modules(path)}
    third_party = imported - sys.stdlib_module_names - {"bert_hf"}
    declared, providers = {canonicalize_name(requirement.name) for requirement in FOR_USERS}, packages_distributions()
    assert "torch" in third_party
    assert [
        name for name in third_party if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    ] == []


def test_every_requirement_has_a_cap():
    everything = [*FOR_USERS, *map(Requirement, EXTRAS["dev"])]
    uncapped = [each.name for each in everything if not any(bound.operator == "<" for bound in each.specifier)]
    assert uncapped == ["bert-hf"]  # the dev extra's reference to the onnx one


def test_the_checkout_has_the_syntax_of_the_gpu_machines_python():
    files = [path for folder in ("bert_hf", "benchmarks", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert [ast.parse(path.read_bytes(), path, feature_version=(3, 12)) for path in files]


def test_carried_code_asks_for_the_same_transformers_as_the_package():
    [transformers] = [requirement for requirement in FOR_USERS if requirement.name == "transformers"]
    assert f">={LEAST_TRANSFORMERS}" in map(str, transformers.specifier)
