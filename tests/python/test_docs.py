"""The manual's Python examples run as they are written, but for their length."""

import re
import shutil

import pandas as pd
import pytest

from bert_hf.tasks import encoders
from tests.support import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/labelling.md"])
def test_the_examples_run(tmp_path, monkeypatch, encoder, page):
    monkeypatch.setattr(encoders, "E5", encoder)  # in place of those that would be downloaded
    for name in ("MINILM", "MULTILINGUAL"):
        monkeypatch.setattr(encoders, name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    lines = (ROOT / "bert_hf/sample/film_talk.txt").read_text().splitlines()[:100]
    (tmp_path / "corpus.txt").write_text("\n".join(lines))
    shutil.copy(ROOT / "bert_hf/sample/reviews.csv", tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    code = "\n".join(blocks).replace("max_minutes=10", "max_steps=3, config_overrides='hidden_size=32'")
    reviews = pd.read_csv("reviews.csv")
    reviews[["review"]].to_excel("sheet.xlsx", index=False)
    names = {"ask_a_person": lambda rows: reviews["sentiment"][rows.index]}
    exec(code, names)

    assert [set(row) for row in names["model"].predict(["A fine film."])] == [{"prediction", "score"}]
    if page == "docs/python.md":
        assert names["trainer"].state.global_step > 0 and -100 in names["masked"][0]["labels"]
