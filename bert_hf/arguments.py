"""Each command's arguments. They stand apart from the commands, so that `--help` and `inspect` import no torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from bert_hf.errors import InputError

if TYPE_CHECKING:
    from bert_hf.files.reading import Source

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
ModelSize = Literal["tiny", "small", "base", "large"]


def flag(description: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": description})


def _names_or_data(given: Any) -> Any:
    """A list of file names, or else the DataFrame or data set that stands in their place, as an `InMemory`."""
    if given is None or isinstance(given, str | os.PathLike):
        return [os.fspath(given)] if given else []
    if isinstance(given, Sequence) and all(isinstance(name, str | os.PathLike) for name in given):
        return [os.fspath(name) for name in given]
    from bert_hf.files.reading import InMemory

    return given if isinstance(given, InMemory) else InMemory(given)


@dataclass(kw_only=True)
class FileArguments:
    encoding: str | None = flag("The files' text encoding, such as cp1252, when it is not UTF-8.")
    column_names: list[str] | None = flag("Names for the columns of a table that has no header.")
    text_column_names: list[str] | None = flag("The text column, or two for sentence pairs. Found if unambiguous.")

    def __post_init__(self) -> None:
        """From Python, each flag that takes files also takes a Path, a DataFrame, a Dataset or a DatasetDict."""
        for name in ("train_file", "validation_file", "test_file", "unlabelled_file"):
            if getattr(self, name, None) is not None:
                setattr(self, name, _names_or_data(getattr(self, name)))
        for name in ("text", "column_names", "text_column_names", "class_names"):
            if (given := getattr(self, name, None)) is not None:
                # One string is one item, not a list of letters. A DataFrame's columns may be numbered.
                items = [given] if isinstance(given, str | int) else list(given)
                setattr(self, name, items if name == "text" else list(map(str, items)))
        if isinstance(label_column := getattr(self, "label_column_name", None), int):
            self.label_column_name: str | None = str(label_column)

    def source(self, files: Any) -> "Source":
        """`files` is a name or a Path, a list of them, a DataFrame, a Dataset or a DatasetDict."""
        from bert_hf.files.reading import InMemory, Source

        files = _names_or_data(files)
        return Source(
            files=tuple(files),
            in_memory=files if isinstance(files, InMemory) else None,
            dataset_name=None if files else getattr(self, "dataset_name", None),
            dataset_config_name=None if files else getattr(self, "dataset_config_name", None),
            encoding=self.encoding,
            column_names=tuple(self.column_names) if self.column_names else None,
            output_dir=getattr(self, "output_dir", None),
        )

    def split_source(self, files: Any, split: str) -> "Source":
        """The files given for a split. Of a saved data set with several splits, that one and never `train`."""
        return self.source(files).at_split(split, getattr(self, f"{split}_split_name", None))


@dataclass(kw_only=True)
class TrainingDataArguments(FileArguments):
    train_file: list[str] | None = flag("Files, folders or globs. A folder with the two Cornell files is Cornell.")
    dataset_name: str | None = flag("A Hub data set, in place of --train_file.")
    dataset_config_name: str | None = flag("The Hub data set's configuration.")
    train_split_name: str | None = flag("The split of a Hub or saved data set to read (default: train).")

    @property
    def named_models(self) -> list[str]:
        """`model_name_or_path`, of which `classify`, `tag` and `suggest` take several."""
        given = getattr(self, "model_name_or_path", None) or []
        return [os.fspath(name) for name in ([given] if isinstance(given, str | os.PathLike) else given)]

    def training_source(self) -> "Source":
        if self.train_file and self.dataset_name:
            raise InputError("Give either --train_file or --dataset_name.")
        if self.dataset_config_name and not self.dataset_name:
            raise InputError("--dataset_config_name belongs to a Hub data set. Give --dataset_name, or leave it out.")
        return self.source(self.train_file).at_split("train", self.train_split_name)


@dataclass(kw_only=True)
class LabelArguments:
    label_column_name: str | None = flag("The label column, or 0/1 columns as in a,b,c. Found if unambiguous.")
    problem_type: ProblemType | None = flag("By default classes, or multi-label where the labels are lists.")
    keep_labels_apart: bool = flag("Keep labels apart that differ only by case or spaces, or as 1 and 1.0.", False)


@dataclass(kw_only=True)
class RunArguments(TrainingDataArguments):
    """What all training commands take. A field left at None comes from the recipe, or is chosen for the run."""

    output_dir: str | None = flag("Where the model goes. The same command again resumes an unfinished run there.")
    recipe: str | None = flag("A recipe's name, or a YAML file of flags. Flags given here override it.")
    model_name_or_path: str | None = flag("The folder or Hub model to start from.")
    validation_file: list[str] | None = flag("Held-out data. By default a seeded share of the training data.")
    validation_split_percentage: float | None = flag("That share, in per cent. 0 trains on everything.")
    validation_split_name: str | None = flag("The data set's split to validate on (default: validation or dev).")
    max_seq_length: int | None = flag("The most tokens in a sample, special tokens included.")
    max_train_samples: int | None = flag("Train on a seeded subset of this many samples.")
    max_eval_samples: int | None = flag("Evaluate on a seeded subset of this many samples.")
    max_minutes: float | None = flag("Fit the learning-rate schedule to this much training time.")
    save_minutes: float | None = flag("Save a checkpoint this often (default: 10).")
    muon: bool | None = flag("Train the blocks' matrices with Muon, and the rest with AdamW.")
    cuda_graphs: bool | None = flag("Replay training steps from CUDA graphs (default: true on a GPU).")
    overwrite: bool = flag("Replace the run in --output_dir, and a different model in the Hub repo.", False)
    trust_remote_code: bool = flag("Allow a Hub repo's own code to run when its tokenizer is loaded.", False)
    # Any field of transformers.TrainingArguments, such as {"learning_rate": 1e-3}. On the command line, plain flags.
    training: dict[str, Any] = field(default_factory=dict)

    def held_out_source(self, split: Literal["validation", "test"]) -> "Source | None":
        """The split's own files, or else that split of the data set that is trained on."""
        files, name = getattr(self, f"{split}_file"), getattr(self, f"{split}_split_name")
        if files:
            return self.split_source(files, split)
        if split == "validation" and self.validation_split_percentage is not None:
            if name:
                raise InputError("Give either --validation_split_name or --validation_split_percentage.")
            return None
        return self.training_source().with_split(split, name, getattr(self, "label_column_name", None))


@dataclass(kw_only=True)
class PretrainArguments(RunArguments):
    """Train a tokenizer and pretrain an encoder. Recipes: modern (default), bert, cornell, roberta."""

    streaming: bool | None = flag("Download only as much of --dataset_name as the run can use.")
    model_size: ModelSize | None = flag("4x256, 8x512, 12x768 or 24x1024.")
    config_overrides: str | None = flag("Changes to the model's config, as in num_hidden_layers=6,pre_norm=false.")
    initialization: Literal["text", "random"] | None = flag("Start from the text's statistics (modern), or noise.")
    objective: Literal["mlm", "mlm+nsp"] | None = flag("Masked tokens alone, or next-sentence prediction too.")
    sample_losses: bool | None = flag("Add the bag and topic losses (default: with the text start, no NSP).")
    long_pairs: Literal["split", "truncate"] | None = flag("For NSP: split long lines (default), or cut the pairs.")
    join_lines: bool | None = flag("Without NSP, fill each sample with the lines of a document (modern does).")
    tokenizer_name: str | None = flag("An existing tokenizer, in place of training one.")
    tokenizer_type: Literal["lossless", "wordpiece", "bpe"] | None = flag("The default, BERT's or RoBERTa's kind.")
    vocab_size: int | None = flag("The most tokens in the vocabulary. A model that is continued gets a new one.")
    lowercase: bool | None = flag("Lower-case the text. Accents are always kept.")
    min_frequency: int | None = flag("How often two pieces must stand together to be merged.")
    limit_alphabet: int | None = flag("The most single characters in the vocabulary. Not for bpe.")
    mlm_probability: float | None = flag("The share of tokens to predict.")
    whole_word_mask: bool | None = flag("Mask all pieces of a word or none.")
    masking: Literal["dynamic", "static"] | None = flag("Draw masks and NSP pairs each epoch (default), or once.")


@dataclass(kw_only=True)
class FineTuningArguments(RunArguments):
    model_name_or_path: list[str] | None = flag(  # type: ignore[assignment]
        "The folder or Hub model to start from, or several to choose among. By default a few small ones are compared."
    )
    word_path: bool | None = flag("Add a linear model of the words themselves, as far as it helps (default: true).")
    test_file: list[str] | None = flag("Scored once, with the saved model.")
    test_split_name: str | None = flag("The data set's split to score (default: test).")


@dataclass(kw_only=True)
class TagArguments(FineTuningArguments):
    """Fine-tune a tagger: named entities, or any other tag for each word."""

    text_column_names: list[str] | None = flag("The column of words or texts. In a CoNLL file its number (default: 1).")
    label_column_name: str | None = flag("The column of tags or spans. In a CoNLL file its number (default: the last).")
    tag_names: list[str] | None = flag("Where the tags are numbers, their names in order.")
    freeze_embeddings: bool | None = flag("Leave the token embeddings as they are (default: for a Hub encoder).")


@dataclass(kw_only=True)
class ClassifyArguments(LabelArguments, FineTuningArguments):
    """Fine-tune a text classifier. Recipe: sentiment."""

    class_names: list[str] | None = flag("Classes as NAME or NAME=DESCRIPTION. They suffice without any labelled rows.")
    unlabelled_file: list[str] | None = flag("Texts without labels. The model also learns from pseudo-labels for them.")
    max_unlabelled_samples: int | None = flag("Use a seeded subset of this many of those texts. 0 uses none.")
    teacher: str | None = flag("A trained classifier, whose answers the model learns to give.")
    keep_layers: int | None = flag("Use only the encoder's first so many layers, for a model that answers sooner.")
    truncation: Literal["windows", "head_tail", "head", "tail"] | None = flag("How a long text is read or cut.")
    max_windows: int | None = flag("The most windows of --max_seq_length tokens that are read of one text.")
    pooling: Literal["last4_mean", "last4", "cls", "mean", "stock"] | None = flag(
        "What the head reads (default: last4_mean). Only stock exports to a stock class."
    )
    fit_head: bool | None = flag("First fit the head on the frozen encoder (default: true, but not for pairs).")
    calibrate: bool | None = flag("Fit the scores, and the multi-label threshold, on unseen rows (default: true).")
    class_weights: str | None = flag("'balanced', 'none', or as in spam=5,ham=1. By default rare ones gain.")
    freeze_encoder: bool | None = flag("Train the head alone (default: where tuning does not help).")
    adapt_epochs: float | None = flag("First continue MLM on the training texts for this many epochs.")


@dataclass(kw_only=True)
class SuggestArguments(LabelArguments, TrainingDataArguments):
    """Choose the rows of a sheet that are best labelled next."""

    train_file: list[str] | None = flag("The sheet of texts, and the files of earlier rounds that you have filled in.")
    count: int = flag("How many rows to label in this round (default: 100).", 100)
    output_file: str | None = flag("Gets those rows, such as round1.xlsx. Its ending sets the format.")
    class_names: list[str] | None = flag("Classes as NAME or NAME=DESCRIPTION. They give guesses from the start.")
    model_name_or_path: list[str] | None = flag("The encoder, or several to choose among. By default a small one.")
    seed: int = flag("For the choice among equally good rows.", 42)
    use_cpu: bool = flag("Stay on the CPU even if there is a GPU.", False)
    trust_remote_code: bool = flag("Allow a Hub repo's own code to run when its tokenizer is loaded.", False)


@dataclass(kw_only=True)
class InferenceArguments(FileArguments):
    model_name_or_path: str | None = flag("A trained model's folder or Hub name.")
    dtype: Literal["float32", "bfloat16", "float16", "int8"] = flag(
        "Less is faster, and less exact. int8 runs on the CPU.", "float32"
    )
    use_cpu: bool = flag("Stay on the CPU even if there is a GPU.", False)


@dataclass(kw_only=True)
class PredictArguments(InferenceArguments):
    """Classify or tag texts, or fill their masks with a pretrained model."""

    text: list[str] | None = flag("Texts to read. For a model of sentence pairs, two at a time.")
    input_file: str | None = flag("A file of texts, in place of --text.")
    output_file: str | None = flag("Gets the input's rows with `prediction` and `score`. Its ending sets the format.")
    top_k: int | None = flag("Give lists of at most this many labels and scores, likeliest first.")
    threshold: float | None = flag("Give no label whose score is lower. By default a multi-label model's own.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.input_file, os.PathLike):
            self.input_file = os.fspath(self.input_file)
        elif self.input_file is not None and not isinstance(self.input_file, str):
            self.input_file = _names_or_data(self.input_file)


@dataclass(kw_only=True)
class EvaluateArguments(InferenceArguments):
    """Score a classifier or a tagger on labelled texts, or an encoder on plain ones."""

    test_file: list[str] | None = flag("The labelled texts.")
    test_split_name: str | None = flag("The split to score, if --test_file is a saved data set (default: test).")
    label_column_name: str | None = flag("The label column. By default the one that the model was trained on.")
    tag_names: list[str] | None = flag("For a tagger: where the data's tags are numbers, their names in order.")
    output_dir: str | None = flag("Also write the per-class table, the confusion matrix and the mistakes there.")


@dataclass(kw_only=True)
class InspectArguments(LabelArguments, TrainingDataArguments):
    """Print, as JSON, what a run would read."""


@dataclass(kw_only=True)
class ExportArguments(FileArguments):
    """Write a model as a stock transformers class, or as ONNX."""

    model_name_or_path: str | None = flag("A trained model's folder or Hub name.")
    format: Literal["transformers", "onnx"] = flag("The form to write.", "transformers")
    quantize: Literal["int8"] | None = flag("Make an ONNX export smaller and faster, and less exact.")
    input_file: str | None = flag("Texts on which the export's answers are compared with the source's.")
    output_dir: str | None = flag("Where the export goes.")
    overwrite: bool = flag("Replace an earlier export in --output_dir.", False)


@dataclass(kw_only=True)
class PushArguments:
    """Upload a trained model to the Hub."""

    model_name_or_path: str | None = flag("A trained model's folder.")
    hub_model_id: str | None = flag("The repo, as user/name. By default the folder's name, under your account.")
    hub_private_repo: bool | None = flag("A new repo is private unless this is false.")
    hub_revision: str | None = flag("The branch to push to.")
    hub_token: str | None = flag("By default the token of `hf auth login` or HF_TOKEN.")
    overwrite: bool = flag("Replace a different model in the repo.", False)


@dataclass(kw_only=True)
class DemoArguments:
    """Pretrain, fine-tune and predict on a small built-in sample, offline."""

    output_dir: str = flag("Where the two models go.", "demo")
    overwrite: bool = flag("Replace an earlier demo in --output_dir.", False)
