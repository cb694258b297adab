"""The manual's Python examples run as they are written, but for their length."""

import re
import runpy
import shutil

import pandas as pd
import pytest

from bert_hf.tasks import encoders
from tests.support import ROOT


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch, encoder):
    """A tiny encoder takes the place of those that would be downloaded."""
    for name in ("MINILM", "MULTILINGUAL", "MULTILINGUAL_BERT"):
        monkeypatch.setattr(encoders, name, str(tmp_path))
    for name in ("E5", "ROBERTA"):
        monkeypatch.setattr(encoders, name, encoder)
    monkeypatch.chdir(tmp_path)


def code_of(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))
    return re.sub(r"max_minutes=[\d.]+", "max_steps=3, config_overrides='hidden_size=32'", code)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/labelling.md"])
def test_the_examples_run(tmp_path, page):
    lines = (ROOT / "bert_hf/sample/film_talk.txt").read_text().splitlines()[:100]
    (tmp_path / "corpus.txt").write_text("\n".join(lines))
    shutil.copy(ROOT / "bert_hf/sample/reviews.csv", tmp_path)
    reviews = pd.read_csv("reviews.csv")
    reviews[["review"]].to_excel("sheet.xlsx", index=False)
    names = {"ask_a_person": lambda rows: reviews["sentiment"][rows.index]}
    exec(code_of(page), names)

    assert [set(row) for row in names["model"].predict(["A fine film."])] == [{"prediction", "score"}]
    if page == "docs/python.md":
        assert names["trainer"].state.global_step > 0 and -100 in names["masked"][0]["labels"]


@pytest.mark.parametrize(
    "page, printed", [("sheet", "likelier_label"), ("corpus", "'label': 'positive'"), ("entities", "PRICE £12.50")]
)
def test_the_tutorials_run(encoder, capsys, page, printed):
    exec(code_of(f"docs/tutorials/{page}.md").replace("sentence-transformers/all-MiniLM-L6-v2", encoder), {})
    assert printed in capsys.readouterr().out


def test_the_api_reference_has_todays_docstrings():
    script = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "Run: python docs/make_api.py"


def test_every_link_between_pages_leads_to_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], page
