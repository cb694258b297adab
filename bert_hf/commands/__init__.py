"""One module a command: a function that takes its dataclass from `bert_hf.arguments`."""
