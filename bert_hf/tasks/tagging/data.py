"""From the tagger's flags to its sentences."""

import numpy as np

from bert_hf.arguments import TagArguments
from bert_hf.data.coverage import sample_of_texts
from bert_hf.data.splits import hold_out_stratified, subset, text_ids
from bert_hf.files.reading import read_tagged
from bert_hf.runs.run import Run
from bert_hf.tasks.fine_tuning import fingerprints, sources, split_rows
from bert_hf.tasks.tagging.sentences import Sentences
from bert_hf.tasks.tagging.tags import Tags, written_tags


class TaggedData:
    """Reads the files. `true` has each one's tags, as a model learns them. `split` then gives each side its rows."""

    def __init__(self, arguments: TagArguments) -> None:
        columns = arguments.text_column_names, arguments.label_column_name
        self.files = {name: read_tagged(source, *columns) for name, source in sources(arguments).items()}
        self.fingerprints = fingerprints(self.files)
        written = {name: written_tags(texts, arguments.tag_names) for name, texts in self.files.items()}
        self.tags = Tags.fit(self.files["train"], written["train"])
        self.true = {name: self.tags.checked(texts, written[name]) for name, texts in self.files.items()}

    def split(self, run: Run) -> None:
        training, has_tag = self.files["train"], {}
        for name, tags in self.true.items():  # so that each tag is on both sides
            has_tag[name] = np.zeros((len(tags), len(self.tags.names)), bool)
            has_tag[name][np.arange(len(tags)).repeat(list(map(len, tags))), self.tags.numbers(tags)] = True

        def hold_out() -> np.ndarray:
            ids = text_ids(training.dataset, training.fingerprint)
            return hold_out_stratified(ids, has_tag["train"], run.arguments.validation_split_percentage, run.data_seed)

        self.splits, self.report = split_rows(
            run, self.files, has_tag, hold_out, lambda rows, _, most, seed: subset(rows, most, seed)
        )
        self.training_rows = self.splits["train"][1]
        self.sample = sample_of_texts(training.dataset, self.training_rows)

    def sentences(self, tags: Tags) -> dict[str, Sentences]:
        """Of each split, for a model with these `tags`."""
        return {
            split: Sentences(self.files[name], rows, [self.true[name][row] for row in rows], tags)
            for split, (name, rows) in self.splits.items()
        }
