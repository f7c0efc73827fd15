"""BLEU as papers on Multi30k give it: lower-cased, with Moses's punctuation and tokens.

    python score.py REFERENCES TRANSLATIONS

It needs trainkit's `moses` extra.
"""

import gzip
import sys

from sacrebleu import BLEU
from sacremoses import MosesPunctNormalizer, MosesTokenizer


def tokenized(path: str) -> list[str]:
    """The steps that made the data set's `lc.norm.tok` files."""
    normalizer, tokenizer = MosesPunctNormalizer("de"), MosesTokenizer("de")
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as lines:
        return [tokenizer.tokenize(normalizer.normalize(each.lower()), return_str=True) for each in lines]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    references, translations = map(tokenized, sys.argv[1:])
    if len(references) != len(translations):
        sys.exit(f"{len(references)} references, but {len(translations)} translations")
    # With no tokenizer and no smoothing, this is Moses's multi-bleu.perl.
    print(BLEU(tokenize="none", smooth_method="none", force=True).corpus_score(translations, [references]))
