"""The files that are copied into each checkpoint, and so can never be upgraded."""

import re
import sys
from pathlib import Path

import pytest
from transformers.dynamic_module_utils import get_class_from_dynamic_module, get_imports, get_relative_imports

import bert_hf.model
from bert_hf.model import BertHFModel
from tests.support import tiny_model

FILES = sorted(Path(bert_hf.model.__file__).parent.glob("[!_]*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_only_public_torch_is_named(path):
    private = r"torch\.ops\b|\b(?:torch|nn|functional)(?:\.\w+)*\._[a-zA-Z]\w*|from torch\S* import .*\b_\w+"
    assert re.findall(private, path.read_text()) == []
    assert set(get_imports(path)) - sys.stdlib_module_names <= {"torch", "transformers", "huggingface_hub"}


def test_the_main_file_imports_every_other():
    """Some releases of transformers copy only a file's direct imports out of a local folder."""
    [main] = [path for path in FILES if path.stem == "modeling_bert_hf"]
    assert {main.stem, *get_relative_imports(main)} == {path.stem for path in FILES}


@pytest.mark.parametrize("reference", ["configuration_bert_hf.BertHFConfig", "modeling_bert_hf.BertHFModel"])
@pytest.mark.parametrize("version", ["4.57.1", "5.0.0rc1", "5.9.0", "5.17.0.dev0", "6.0.0"])
def test_an_old_transformers_is_told_the_least_version(version, reference, tmp_path, monkeypatch):
    tiny_model(BertHFModel).save_pretrained(tmp_path / "model")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("transformers.__version__", version)
    try:
        if version.startswith(("5.17", "6")):
            assert reference.endswith(get_class_from_dynamic_module(reference, tmp_path / "model").__name__)
        else:
            monkeypatch.setitem(sys.modules, "huggingface_hub.dataclasses", None)  # importing these now fails
            monkeypatch.setitem(sys.modules, "transformers.modeling_outputs", None)
            with pytest.raises(ImportError, match=f"needs transformers 5.17 or newer, and {version} is installed"):
                get_class_from_dynamic_module(reference, tmp_path / "model")
    finally:
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]
