"""Uploads a model to the Hub: only the files on an allow-list, in one commit."""

import hashlib
import shlex
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoSibling

import bert_hf.model
from bert_hf.errors import InputError, first_line
from bert_hf.hub.card import CARD, PLOTS, for_repo

_WEIGHTS = ("model.safetensors", "model-?????-of-?????.safetensors", "model.onnx", "model.onnx.data")
_CODE = tuple(path.name for path in Path(bert_hf.model.__file__).parent.glob("[!_]*.py"))
_ALLOWED = (
    *_WEIGHTS, *_CODE, *PLOTS, CARD,
    "config.json", "model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json",
    "sentence_bert_config.json",
)  # fmt: skip
# Needed only without a tokenizer.json. Beside one, a file of such a name may well be the user's own.
_OLD_TOKENIZER_FILES = (
    "added_tokens.json", "special_tokens_map.json", "vocab.txt", "vocab.json", "merges.txt", "bpe.codes",
    "sentencepiece.bpe.model", "spiece.model", "spm.model", "tokenizer.model",
)  # fmt: skip
_ANY_MODEL = (
    "*.safetensors",
    "*.bin",
    "*.onnx",
    "*.h5",
    "*.msgpack",
    "*.gguf",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "config.json",
)


def model_files(folder: Path) -> list[Path]:
    """The files of `folder` that make up the model, and that alone may leave the machine."""
    allowed = _ALLOWED if (folder / "tokenizer.json").exists() else _ALLOWED + _OLD_TOKENIZER_FILES
    if not (folder / "modeling_bert_hf.py").exists():  # an export has no code, so a layers.py there is the user's
        allowed = tuple(name for name in allowed if name not in _CODE)
    return sorted(path for path in folder.glob("*") if path.is_file() and _matches(path.name, allowed))


def check_access(
    repo_id: str | None,
    folder: str | Path,
    *,
    token: str | None = None,
    private: bool | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> str:
    """Fails now if `push` would be refused later. Creates the repo if it is new, and returns its full id."""
    api, folder = HfApi(token=token), Path(folder)
    repo_id = repo_id or folder.resolve().name
    try:
        user = api.whoami()["name"]
        repo_id = repo_id if "/" in repo_id else f"{user}/{repo_id}"
        api.create_repo(repo_id, private=private is not False, exist_ok=True)
        api.auth_check(repo_id, write=True)
        is_public = not api.model_info(repo_id).private
        branch = _branch(api, repo_id, revision)
    except LocalTokenNotFoundError as error:
        raise InputError("Pushing needs a Hub token: run `hf auth login`, or set HF_TOKEN.") from error
    except HFValidationError as error:
        raise InputError(f"{repo_id} cannot name a Hub repo. Pass --hub_model_id user/name. ({error})") from error
    except Exception as error:  # the client's transport errors share no base class across its versions
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise InputError(
                f"The Hub refused the token, or it gives no write access to {repo_id}. "
                "Run `hf auth login` with a token that does, or pass another --hub_model_id."
            ) from error
        raise InputError(f"Cannot reach {repo_id} on the Hub. Check the connection. ({_reason(error)})") from error
    if private and is_public:
        raise InputError(f"{repo_id} exists and is public. Make it private on the Hub, or pass another --hub_model_id.")
    if branch and not overwrite and _holds_another_model(branch.siblings or [], folder):
        raise InputError(
            f"{repo_id} holds a different model. Pass another --hub_model_id, or --overwrite to replace it."
        )
    return repo_id


def push(
    folder: str | Path,
    repo_id: str | None,
    *,
    token: str | None = None,
    private: bool | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> str:
    """Returns the model's URL. Whatever happens, `folder` is left as it was."""
    api, folder = HfApi(token=token), Path(folder)
    files = model_files(folder)
    if not (folder / "config.json").is_file() or not any(_matches(path.name, _WEIGHTS) for path in files):
        raise InputError(f"{folder} holds no trained model. Give the --output_dir of a finished run or of an export.")
    try:
        # Again, because the repo may have changed during a long run.
        repo_id = check_access(repo_id, folder, token=token, private=private, revision=revision, overwrite=overwrite)
        _commit(api, files, repo_id, revision)
    except Exception as error:
        flags = {"model_name_or_path": folder, "hub_model_id": repo_id, "hub_revision": revision}
        flags |= {"hub_private_repo": None if private is None else str(private).lower()}
        retry = " ".join(f"--{flag} {shlex.quote(str(value))}" for flag, value in flags.items() if value is not None)
        cause = error if isinstance(error, InputError) else f"The upload failed ({_reason(error)})."
        raise InputError(
            f"{cause}\nThe model is safe on disk in {folder}. To try again: "
            f"bert-hf push {retry}{' --overwrite' if overwrite else ''}"
        ) from error
    return f"{api.endpoint}/{repo_id}" + (f"/tree/{revision}" if revision else "")


def _commit(api: HfApi, files: list[Path], repo_id: str, revision: str | None) -> None:
    branch = _branch(api, repo_id, revision)
    if branch is None:
        # From the repo's first commit: a branch of main would start with main's model in it.
        api.create_branch(repo_id, branch=revision or "main", revision=api.list_repo_commits(repo_id)[-1].commit_id)
        branch = api.model_info(repo_id, revision=revision)
    contents: dict[str, Path | bytes] = {path.name: path for path in files}
    if isinstance(card := contents.get(CARD), Path):
        contents[CARD] = for_repo(card.read_text(encoding="utf-8"), repo_id, revision).encode()
    # What a replaced model leaves behind could be loaded together with the new one.
    leftovers = [
        name
        for name in (file.rfilename for file in branch.siblings or ())
        if name not in contents and "/" not in name and _matches(name, _ALLOWED + _OLD_TOKENIZER_FILES + _ANY_MODEL)
    ]
    replaces = _holds_another_model(branch.siblings or [], files[0].parent)
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(name, content) for name, content in contents.items()),
        *(CommitOperationDelete(name) for name in leftovers if replaces),
    ]
    api.create_commit(
        repo_id, operations, commit_message="Upload with bert-hf", revision=revision, parent_commit=branch.sha
    )


def _branch(api: HfApi, repo_id: str, revision: str | None) -> ModelInfo | None:
    try:
        return api.model_info(repo_id, revision=revision, files_metadata=True)
    except RevisionNotFoundError:
        return None


def _holds_another_model(remote: list[RepoSibling], folder: Path) -> bool:
    """A model is the folder's own if its weights are the same, byte for byte."""
    if not any(_matches(file.rfilename, _ANY_MODEL) for file in remote):
        return False
    weights = [file for file in remote if _matches(file.rfilename, _WEIGHTS)]
    return not (weights and all(_is_same(file, folder / file.rfilename) for file in weights))


def _is_same(remote: RepoSibling, path: Path) -> bool:
    if not path.is_file():
        return False
    if remote.lfs is None:
        return hashlib.sha1(b"blob %d\0" % path.stat().st_size + path.read_bytes()).hexdigest() == remote.blob_id
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == remote.lfs.sha256


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _reason(error: Exception) -> str:
    return getattr(error, "server_message", None) or first_line(error)
