"""The same as `bert-hf pretrain`."""

import sys

from bert_hf.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
