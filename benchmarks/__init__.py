"""bert-hf beside stock transformers, on real text. Run `python -m benchmarks --help` in a checkout."""
