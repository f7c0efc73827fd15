"""What `filter` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainkit.cli.rendering import table
from trainkit.console import escape_line

_SHOWN_CHARACTERS = 60


def filter_lines(report: Mapping[str, Any]) -> Iterator[str]:
    for name, corpus in report["corpora"].items():
        languages = " to ".join("/".join(each) or "any" for each in corpus["languages"].values())
        yield f"{escape_line(name)}: kept {corpus['kept']:,} of {corpus['read']:,}" + f", {languages}" * bool(
            languages
        )
        rows = {}
        for rule, tally in corpus["rules"].items():
            first = [
                each[:_SHOWN_CHARACTERS]
                for example in tally["examples"][:1]
                for key, each in example.items()
                if key != "where"
            ]
            rows[rule] = f"{tally['dropped']:>9,}  {' | '.join(first)}".rstrip()
        yield from (f"  {line}" for line in table(rows))
        if corpus.get("unjudged"):
            yield f"  {corpus['unjudged']:,} pair(s) were too long for the model, and are kept"
    yield f"Wrote {escape_line(report['output'])}, with report.json, dropped.jsonl and recipe.yaml"
