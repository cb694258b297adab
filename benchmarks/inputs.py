"""The data and the model that both sides get. bert-hf's own preparation makes them, so both see the same tokens."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.jobs import REHEARSAL
from bert_hf.arguments import ClassifyArguments, PretrainArguments
from bert_hf.convert.loading import load_tokenizer
from bert_hf.data.splits import subset
from bert_hf.data.tokenizer import portable_copy
from bert_hf.files.reading import Source, read_corpus
from bert_hf.model import BertHFConfig
from bert_hf.recipes import with_recipe
from bert_hf.runs.identity import Choices
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.labels import Labels
from bert_hf.tasks.classification.rows import ClassifierTokenizer, Split
from bert_hf.tasks.pretraining.data import Corpora, PretrainingData
from bert_hf.tasks.pretraining.start import choose_tokenizer

SEED = 42


@dataclass
class Paths:
    data: Path  # with the folders cornell, imdb and italian
    work: Path

    def find(self, pattern: str) -> list[str]:
        found = sorted(map(str, self.data.glob(pattern)))
        if not found:
            raise SystemExit(f"There is no {pattern} in {self.data}. docs/performance.md says where to get it.")
        return found

    def full_rows(self) -> list[str]:
        """Reviews joined into very long lines, which then split into rows with no padding."""
        path = self.work / "full_rows.txt"
        if not path.exists():
            reviews = read_corpus(Source(tuple(self.find("imdb/unlabelled.txt*")))).dataset["text"][:]
            lines = (" ".join(reviews[start : start + 500]) for start in range(0, len(reviews), 500))
            path.write_text("\n".join(lines), encoding="utf-8")
        return [str(path)]

    def bert_base(self) -> str:
        """BERT-base's shape with random weights, which train as fast as real ones, and a tokenizer of its size."""
        folder = self.work / "bert-base"
        if not (folder / "model.safetensors").exists():
            flags = PretrainArguments(
                train_file=self.find("imdb/unlabelled.txt*"), vocab_size=30522, tokenizer_type="wordpiece"
            )
            tokenizer = choose_tokenizer(flags, _texts(flags), "base", SEED)
            portable_copy(tokenizer, model_max_length=512).save_pretrained(folder)
            config = transformers.BertConfig(num_hidden_layers=1 if REHEARSAL else 12)
            transformers.BertForSequenceClassification(config).save_pretrained(folder)
        return str(folder)


def _texts(arguments: PretrainArguments) -> Corpora:
    texts = Corpora(arguments)
    texts.split(None, SEED, Choices())
    return texts


def pretraining_data(flags: dict[str, Any]) -> tuple[Any, PretrainingData]:
    arguments = PretrainArguments(**flags)
    arguments = with_recipe(replace(arguments, recipe=arguments.recipe or "modern"))
    texts = _texts(arguments)
    tokenizer = choose_tokenizer(arguments, texts, arguments.model_size or "base", SEED)
    return tokenizer, PretrainingData(arguments, texts, tokenizer, arguments.max_seq_length or 128, SEED)


def classification_data(flags: dict[str, Any]) -> tuple[Any, Any]:
    arguments = with_recipe(ClassifyArguments(**flags))
    tokenizer = load_tokenizer(str(arguments.model_name_or_path))
    config = BertHFConfig(max_seq_length=arguments.max_seq_length, sep_token_id=tokenizer.sep_token_id)
    examples = LabelledData(arguments).files["train"]
    labels = Labels.fit(examples).encode(examples)
    rows = subset(np.arange(len(labels)), arguments.max_train_samples, SEED)
    return tokenizer, ClassifierTokenizer(tokenizer, config).split(Split(examples, labels, rows))
