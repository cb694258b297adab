import os
import subprocess
import sys
import threading

import pytest
from huggingface_hub import constants

from bert_hf.model import BertHFForPreTraining, BertHFForSequenceClassification
from tests.hub.loopback_hub import WRITE_TOKEN, LoopbackHub
from tests.hub.models import CLASSIFIER, RECIPE_LAYOUTS, save_ours


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder for each recipe's layout and one for a classifier of pairs. Tests must not change them."""
    root = tmp_path_factory.mktemp("saved")
    folders = {name: save_ours(BertHFForPreTraining, root / name, **layout) for name, layout in RECIPE_LAYOUTS.items()}
    return folders | {"classifier": save_ours(BertHFForSequenceClassification, root / "classifier", **CLASSIFIER)}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub of this test's own, which the client uses in this process and in those that it starts."""
    with LoopbackHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"):
            monkeypatch.setenv(name, "1")
            monkeypatch.setattr(constants, name, True)
        # The client's own default. A huge one, as is set for a slow mirror, overflows when it connects.
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "10")
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        yield server
        server.shutdown()


@pytest.fixture
def python(tmp_path):
    """Runs a new Python process outside the checkout: offline, unless the test has a Hub of its own."""

    def run(*arguments, check=True):
        environment = {**os.environ, "HF_MODULES_CACHE": str(tmp_path / "modules"), "OMP_NUM_THREADS": "1"}
        environment["HF_HUB_OFFLINE"] = "0" if os.environ.get("HF_TOKEN") == WRITE_TOKEN else "1"
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert not check or done.returncode == 0, done.stderr[-4000:]
        return done

    return run
