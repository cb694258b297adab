"""Run in a new process: opens models the way a stranger's script would, and saves what they answer."""

import contextlib
import io
import json
import sys
from pathlib import Path

request = json.loads(sys.argv[1])
if request["with_package"]:
    import bert_hf  # noqa: F401
else:
    sys.modules["bert_hf"] = None  # importing it now fails

import torch  # noqa: E402
import transformers  # noqa: E402


def answers(name, own_code, auto_classes, task):
    options = {"trust_remote_code": True} if own_code and not request["with_package"] else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    batch = tokenizer(request["texts"], padding=True, return_tensors="pt")
    found = {"input_ids": batch["input_ids"]}
    for auto_class in auto_classes:
        model, report = getattr(transformers, auto_class).from_pretrained(name, **options, output_loading_info=True)
        found[auto_class] = {"output": model(**batch)[0].detach(), "missing": sorted(report["missing_keys"])}
    text = f"a {tokenizer.mask_token} film" if task == "fill-mask" else request["long_text"]
    found["pipeline"] = transformers.pipeline(task, model=name, **options)(text)[0]["score"]
    if Path(name).is_dir():
        with contextlib.chdir(name):
            found["snippet"] = run_snippet(Path("README.md"))
    else:
        found["snippet"] = run_snippet(Path(transformers.utils.cached_file(name, "README.md")))
    if own_code and task == "fill-mask":
        found["trained"] = train(name, tokenizer, options)
    return found


def run_snippet(card):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(card.read_text().split("```python")[1].split("```")[0], {})
    return printed.getvalue()


def train(name, tokenizer, options):
    """For each head: how far a plain Trainer moved the weights, and whether its checkpoint loads as it was saved."""
    rows = [dict(tokenizer(text)) for text in request["texts"]]
    masking = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
    labelled = [row | {"label": 2 * index} for index, row in enumerate(rows)]
    found = {}
    for auto_class, extra, data, collator in (
        (transformers.AutoModelForMaskedLM, {}, rows, masking),
        (transformers.AutoModelForPreTraining, {}, [row | {"next_sentence_label": 1} for row in rows], masking),
        (transformers.AutoModelForSequenceClassification, {"num_labels": 3}, labelled, None),
    ):
        model = auto_class.from_pretrained(name, **options, **extra)
        before = model.get_input_embeddings().weight.clone()
        arguments = transformers.TrainingArguments("run", max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
        transformers.Trainer(model, arguments, collator, data, processing_class=tokenizer).train()
        reloaded = auto_class.from_pretrained("run/checkpoint-2", **options).state_dict()
        found[auto_class.__name__] = (
            (model.get_input_embeddings().weight - before).abs().max().item(),
            all(torch.equal(tensor, reloaded[key]) for key, tensor in model.state_dict().items()),
        )
    return found


torch.save({model["name"]: answers(**model) for model in request["models"]}, "answers.pt")
