"""Other layouts of a model, and the way to the Hub."""
