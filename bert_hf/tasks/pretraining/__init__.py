"""Pretraining: from raw text to a tokenizer and an encoder."""
