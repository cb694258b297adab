"""The same as `bert-hf classify`."""

import sys

from bert_hf.cli import main

if __name__ == "__main__":
    main(["classify", *sys.argv[1:]])
