"""The same as `bert-hf tag`."""

import sys

from bert_hf.cli import main

if __name__ == "__main__":
    main(["tag", *sys.argv[1:]])
