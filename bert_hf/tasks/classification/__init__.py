"""Classification: from labelled texts to a classifier."""
