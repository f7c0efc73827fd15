"""Run folders written by hand, and a page's content read without a browser."""

import json
import re

from tests.support import write_lines


def train_row(step, **figures):
    usual = {"loss": 1 + 1 / step, "grad_norm": 1.0, "learning_rate": 0.01, "tokens": 100}
    return {"event": "train", "step": step, **usual, "tokens_per_second": 50.0, **figures}


def valid_row(step, corpus="valid", **figures):
    return {"event": "valid", "step": step, "corpus": corpus, "perplexity": 9.0, "accuracy": 50.0, **figures}


def rank_row(step, rank, host="node"):
    sizes = dict.fromkeys(("parameter_bytes", "optimizer_bytes", "peak_bytes", "bytes_sent"), 3 * 2**20)
    return {"event": "ranks", "step": step, "rank": rank, "host": host, **sizes}


def write_run(folder, rows, **recipe):
    write_lines(folder / "metrics.jsonl", map(json.dumps, rows))
    write_lines(folder / "recipe.yaml", [json.dumps({"data": {"main": {}}, **recipe})])
    return folder


def figures_in(page):
    """Each plot's traces, by its key."""
    found = re.search(r'id="figures">(.*?)</script>', page.read_text("utf-8"))
    return {figure["key"]: figure["data"] for figure in json.loads(found[1])}
