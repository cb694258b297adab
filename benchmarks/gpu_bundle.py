"""Gathers in build/gpu what benchmarks/gpu.sh needs on a GPU machine that can download nothing.

python -m benchmarks.gpu_bundle DATA
"""

import lzma
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from bert_hf.files.reading import Source, open_table
from bert_hf.files.reading.files import read_lines
from bert_hf.files.writing import write_table

_ROOT = Path(__file__).parents[1]
_BUNDLE = _ROOT / "build" / "gpu"
_MOST_BYTES = 64 * 2**20  # of the bundle and the checkout together
# The machine of docs/development.md lacks these, but for scikit-learn, which it has in a release without `alpha`.
_WHEELS = ["datasets", "dill", "et_xmlfile", "evaluate", "multiprocess", "openpyxl", "python-crfsuite", "scikit-learn"]
_WHOLE_FILES = ["cornell/*", "imdb/train.csv*", "wnut17/train.conll*"]
_UNLABELLED_REVIEWS = 16_000  # enough that the row `full` is timed within its first epoch


def download_wheels() -> None:
    platforms = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (17, 27, 28)]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", *platforms]
    wanted = [f"{name}=={version(name)}" for name in _WHEELS]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", _BUNDLE / "wheels", *wanted], check=True)


def copy_data(data: Path) -> None:
    for file in (file for pattern in _WHOLE_FILES for file in data.glob(pattern)):
        target = _BUNDLE / "data" / file.relative_to(data)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    [unlabelled], [test] = data.glob("imdb/unlabelled.txt*"), data.glob("imdb/test.csv*")
    reviews = list(read_lines(unlabelled, None))[:_UNLABELLED_REVIEWS]
    (_BUNDLE / "data/imdb/unlabelled.txt.xz").write_bytes(lzma.compress("\n".join(reviews).encode()))
    batches = open_table(Source((str(test),))).batches()
    every_eighth = ({name: cells[::8] for name, cells in batch.items()} for batch in batches)
    write_table(_BUNDLE / "data/imdb/test.csv.xz", every_eighth)


def main(data: str) -> None:
    shutil.rmtree(_BUNDLE, ignore_errors=True)
    download_wheels()
    copy_data(Path(data))
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    checkout = subprocess.run(listing, cwd=_ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    files = [*_BUNDLE.rglob("*"), *(_ROOT / name for name in checkout)]
    size = sum(file.stat().st_size for file in files if file.is_file())
    print(f"The checkout and {_BUNDLE} take {size / 2**20:.1f} MiB.")
    if size > _MOST_BYTES:
        raise SystemExit(f"That is over {_MOST_BYTES // 2**20} MiB. Lower _UNLABELLED_REVIEWS, or leave a file out.")


if __name__ == "__main__":
    main(*sys.argv[1:])
