"""From your own text to your own BERT. Importing this package makes its models known to transformers' Auto classes."""

import importlib

import wrapt

# Registration waits for transformers' own import, so that `bert-hf --help` and `inspect` never pay for torch.
wrapt.register_post_import_hook(lambda _: importlib.import_module("bert_hf.model"), "transformers")
