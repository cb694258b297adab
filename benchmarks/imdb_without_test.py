"""Writes IMDB's training file without the reviews that also stand in its test file.

python -m benchmarks.imdb_without_test imdb/train.csv imdb/test.csv train_only.csv
"""

import sys

from bert_hf.files.reading import Source, open_table
from bert_hf.files.writing import write_table


def main(train: str, test: str, output: str) -> None:
    tested = {review for batch in open_table(Source((test,))).batches() for review in batch["review"]}
    kept = (
        {
            name: [cell for cell, review in zip(cells, batch["review"], strict=True) if review not in tested]
            for name, cells in batch.items()
        }
        for batch in open_table(Source((train,))).batches()
    )
    print(f"{write_table(output, kept, [train, test]):,} reviews")


if __name__ == "__main__":
    main(*sys.argv[1:])
