import shlex
import shutil

import pytest
from torch.testing import assert_close
from transformers import AutoModelForMaskedLM, AutoTokenizer

from bert_hf.arguments import PushArguments
from bert_hf.commands.push import push as push_command
from bert_hf.errors import InputError
from bert_hf.hub.push import check_access, push
from tests.hub.loopback_hub import READ_TOKEN, WRITE_TOKEN, Repo

MODEL_FILES = {
    "README.md", "loss.png", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json",
    "attention.py", "backbone.py", "packed.py", "padding.py", "configuration_bert_hf.py", "kernels.py", "layers.py",
    "losses.py", "modeling_bert_hf.py", "pairs.py", "truncation.py", "windows.py", "word_path.py", "word_tags.py",
}  # fmt: skip


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_only_the_model_goes_up_privately_in_one_commit(saved, hub, tmp_path, capsys):
    folder = shutil.copytree(saved["classifier"], tmp_path / "reviews")
    shutil.copytree(saved["classifier"], folder / "checkpoint-2")
    for name in ("run.json", "mistakes.csv", "training_args.bin", "vocab.txt", "train.py", "own.safetensors"):
        (folder / name).write_text("private")
    card = (folder / "README.md").read_text()
    push_command(PushArguments(model_name_or_path=str(folder)))
    assert f"{hub.url}/tester/reviews" in capsys.readouterr().out
    repo = hub.repos["tester/reviews"]
    assert (set(repo.files), repo.private, repo.commits) == (MODEL_FILES, True, 1)
    assert repo.files["model.safetensors"] == weights(folder)
    assert b'name = "tester/reviews"' in repo.files["README.md"]
    assert (folder / "README.md").read_text() == card


def test_a_repo_is_public_only_on_request(saved, hub):
    push(saved["bert"], "open", private=False)
    assert not hub.repos["tester/open"].private
    with pytest.raises(InputError, match="is public"):
        push(saved["bert"], "open", private=True)


@pytest.mark.parametrize(
    "repo_id, token, reason",
    [
        ("new", "hf_wrong", "refused the token"),
        ("new", READ_TOKEN, "no write access to tester/new"),
        ("old", READ_TOKEN, "no write access to tester/old"),
        ("other/new", WRITE_TOKEN, "no write access to other/new"),
        ("two words", WRITE_TOKEN, "cannot name a Hub repo"),
        ("new", None, "hf auth login"),
    ],
)
def test_access_is_checked_before_there_is_a_model(repo_id, token, reason, hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    hub.repos["tester/old"] = Repo(private=True)
    with pytest.raises(InputError, match=reason):
        check_access(repo_id, tmp_path / "missing", token=token)
    assert list(hub.repos) == ["tester/old"]


def test_a_different_model_is_replaced_only_when_asked(saved, hub, tmp_path):
    assert check_access(None, tmp_path / "model") == "tester/model"
    repo = hub.repos["tester/model"]
    push(saved["bert"], "model")
    repo.files.update({"LICENSE": b"theirs", "vocab.txt": b"old", "pytorch_model.bin": b"old"})
    push(saved["bert"], "model")  # the folder's own model
    with pytest.raises(InputError, match="different model"):
        check_access(None, tmp_path / "model")
    with pytest.raises(InputError, match="different model.*--overwrite"):
        push(saved["roberta"], "model")
    assert repo.files["model.safetensors"] == weights(saved["bert"])
    assert "pytorch_model.bin" in repo.files

    push(saved["roberta"], "model", overwrite=True)
    assert repo.files["model.safetensors"] == weights(saved["roberta"])
    assert set(repo.files) == MODEL_FILES | {"LICENSE"}


def test_a_new_branch_leaves_main_alone_and_survives_a_failed_upload(saved, hub):
    push(saved["bert"], "model")
    hub.fail_commits = True
    with pytest.raises(InputError, match="(?s)storage is full.*safe on disk.*bert-hf push .*--hub_revision next"):
        push(saved["roberta"], "model", revision="next")
    hub.fail_commits = False
    assert push(saved["roberta"], "model", revision="next") == f"{hub.url}/tester/model/tree/next"
    branches = hub.repos["tester/model"].branches
    assert branches["main"]["model.safetensors"] == weights(saved["bert"])
    assert branches["next"]["model.safetensors"] == weights(saved["roberta"])
    assert b'name = snapshot_download("tester/model", revision="next")' in branches["next"]["README.md"]


def test_a_folder_without_a_model_creates_no_repo(hub, tmp_path):
    with pytest.raises(InputError, match="holds no trained model"):
        push(tmp_path, "model")
    assert hub.repos == {}


def test_pretraining_pushes_its_model_and_nothing_private(hub, python, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    sentence = "the confidential merger closes on friday"
    (tmp_path / "corpus.txt").write_text("".join(f"{sentence} number {number}\n" for number in range(60)))
    folder = tmp_path / "model"
    command = ["-m", "bert_hf", "pretrain", "--train_file", tmp_path / "corpus.txt", "--output_dir", folder]
    command += ["--config_overrides", "num_hidden_layers=1,hidden_size=16,num_attention_heads=2,intermediate_size=16"]
    command += ["--max_steps", 2, "--save_strategy", "steps", "--save_steps", 1]
    command += ["--use_cpu", "--push_to_hub", "--hub_strategy", "all_checkpoints", "--hub_token"]

    refused = python(*command, "hf_wrong", check=False)
    assert refused.returncode and "refused the token" in refused.stderr and "Traceback" not in refused.stderr
    assert not list(tmp_path.rglob("*.safetensors"))

    hub.fail_commits = True
    failed = python(*command, WRITE_TOKEN, check=False)
    assert failed.returncode and "safe on disk" in failed.stderr and "Traceback" not in failed.stderr
    repo = hub.repos["tester/model"]
    assert repo.files == {}
    checkpoint = folder / "checkpoint-2"
    assert_close(*(AutoModelForMaskedLM.from_pretrained(path).state_dict() for path in (checkpoint, folder)))
    assert len({tuple(AutoTokenizer.from_pretrained(path).encode(sentence)) for path in (checkpoint, folder)}) == 1

    hub.fail_commits = False
    python("-m", "bert_hf", *shlex.split(failed.stderr.rpartition("To try again: bert-hf")[2].splitlines()[0]))
    assert (set(repo.files), repo.private, repo.commits) == (MODEL_FILES, True, 1)
    assert repo.files["model.safetensors"] == weights(folder)
    for private in ("confidential merger", str(tmp_path), "corpus.txt", WRITE_TOKEN):
        assert [name for name, content in repo.files.items() if private.encode() in content] == []
