"""From rows of text to batches: tokenizers, splits, masks and packing."""
