"""Results as plain lines for standard output."""

import json
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainkit.config.sections.distributed import AXES, ParallelDims
from trainkit.console import escape_controls, escape_line
from trainkit.options import format_size
from trainkit.readers.words import NEWLINE
from trainkit.storage import writing

_LAYOUTS = {"hf": "Hugging Face", "trainkit": "trainkit"}


def show(lines: Iterable[str], *, flush: bool = False) -> None:
    """Print lines as UTF-8, whatever the locale. Control characters are escaped only on a terminal."""
    with writing("standard output"):
        sys.stdout.flush()
        for line in map(escape_controls, lines) if sys.stdout.isatty() else lines:
            sys.stdout.buffer.write(f"{line}\n".encode(errors="surrogateescape"))
            if flush:
                sys.stdout.buffer.flush()
        sys.stdout.buffer.flush()


def table(rows: Mapping[str, str]) -> Iterator[str]:
    width = max(map(len, map(escape_line, rows)), default=0)
    return (f"{escape_line(name):<{width}}  {escape_line(text)}" for name, text in rows.items())


def next_steps(recipe: Path) -> list[str]:
    if recipe.suffix == ".sbatch":
        return [
            f"Wrote {recipe}. Fit its #SBATCH lines to your cluster, and then:",
            f"  sbatch {shlex.quote(str(recipe))} RECIPE",
        ]
    enter = [] if recipe.parent == Path() else [f"  cd {shlex.quote(str(recipe.parent))}"]
    fetch = ["  python fetch.py"] if (recipe.parent / "fetch.py").exists() else []
    return [f"Wrote {recipe}. Next:", *enter, *fetch, f"  trainkit train -c {recipe.name}"]


def score_lines(row: dict[str, Any]) -> Iterator[str]:
    from trainkit.runs.metrics import figure_name

    shown = {figure_name(key, row): value for key, value in row.items() if key != "event"}
    return table(
        {key: f"{value:.4f}" if isinstance(value, float) else str(value) for key, value in shown.items()}
    )


def preview_lines(preview: Mapping[str, Any]) -> Iterator[str]:
    for number, example in enumerate(preview["examples"], start=1):
        yield f"Example {number}, of corpus {escape_line(example['corpus'])}"
        rows = {key: " ".join(example[key]) for key in ("source", "input", "target") if key in example}
        if "segments" in example:
            rows = {key: rows[key] for key in rows.keys() & {"source"}}
            for key, title in (("segments", "chosen"), ("rejected_segments", "rejected")):
                yield from [f"  The {title} reply"] * ("rejected_segments" in example)
                yield from _segment_lines(example.get(key, []))
        rows |= {
            key: escape_line(str(example[key])) for key in ("label", "margin", "reference") if key in example
        }
        if any(each["trained"] for each in example.get("segments", [{"trained": True}])):
            rows["loss mask"] = "".join(map(str, example["loss_mask"]))
        if len(example["sequence_lengths"]) > 1:
            rows["sequences"] = " + ".join(map(str, example["sequence_lengths"]))
        yield from (f"  {line}" for line in table(rows))
        yield ""
    yield "In the first bucket:"
    for corpus, read in preview["read"].items():
        counts = ", ".join(
            f"{reason} {total:,}" for reason, total in preview["dropped"].get(corpus, {}).items()
        )
        yield f"  {escape_line(corpus)}: {read:,} lines read; dropped or truncated: {counts or 'none'}"


def _segment_lines(segments: list[dict[str, Any]]) -> Iterator[str]:
    for segment in segments:
        text = json.dumps(segment["text"].replace(NEWLINE, "\n"), ensure_ascii=False)
        yield f"  {'trained' if segment['trained'] else 'given':<9}  {escape_line(text)}"


def plan_lines(plan: Mapping[str, Any]) -> Iterator[str]:
    """The resolved recipe, then the plan as comments, so that the output is itself a recipe."""
    from trainkit.config.loading.resolved import to_yaml

    yield to_yaml(plan["recipe"])
    yield from (f"# {line}" for line in table(_plan_rows(plan)))
    yield "# The recipe is valid."


def _plan_rows(plan: Mapping[str, Any]) -> dict[str, str]:
    start = f"resumes from step {plan['resumes_from']}" if plan["resumes_from"] else "is a new run"
    rows = {"Run": f"{plan['model_path']} {start}, on {plan['device']} in {plan['compute_dtype']}"}
    if plan["gpu_adapter"]:
        rows["GPU adapter"] = plan["gpu_adapter"]
    rows["Back end"] = plan["backend"]
    for name, corpus in plan["corpora"].items():
        roles = [f"{corpus['share']:.0%} of the mix"] if corpus["share"] else []
        roles += ["for validation"] if corpus["validates"] else []
        rows[f"Corpus {name}"] = (
            f"{corpus['lines']:,} lines in {corpus['files']:,} file(s), {' and '.join(roles)}"
        )
    if plan["files_to_build"]:
        rows["To be built"] = ", ".join(plan["files_to_build"])
    rows["Vocabulary"] = ", ".join(f"{side} {size:,}" for side, size in plan["vocabulary_sizes"].items())
    rows["Parameters"] = f"{plan['parameters']:,}"
    if plan["active_parameters"] < plan["parameters"]:
        rows["Parameters"] += f" ({plan['active_parameters']:,} active)"
    if plan["trained_parameters"] < plan["parameters"]:
        rows["Parameters"] += f", of which {plan['trained_parameters']:,} are trained"
    source = (
        "as set" if "context_length" in plan["recipe"]["training"] else "as training.context_length is unset"
    )
    rows["Context length"] = f"{plan['context_length']:,} tokens, {source}"
    rows |= _batch_rows(plan["batches"], plan["layout"]["data"]) | _layout_rows(plan)
    return rows | _fit_rows(plan["fit"], is_set="memory_limit" in plan["recipe"]["training"])


def _fit_rows(fit: Mapping[str, Any], *, is_set: bool) -> dict[str, str]:
    if fit["limit_bytes"] is None:
        return {"Memory limit": "unknown, as these ranks need other machines; set training.memory_limit"}
    source = "by training.memory_limit" if is_set else "which is what is free now"
    return {
        "Memory limit": f"{format_size(fit['limit_bytes'])}, {source}",
        "Checkpointing": f"the activations of {fit['checkpointed_blocks']} of {fit['blocks']} blocks",
        "Passes": f"{fit['passes']} for the largest micro-batch",
    }


def _layout_rows(plan: Mapping[str, Any]) -> dict[str, str]:
    def breakdown(sizes: dict[str, int]) -> str:
        parts = " + ".join(
            f"{name.replace('_', ' ')} {size / 2**20:,.1f}" for name, size in sizes.items() if size
        )
        return f"about {sum(sizes.values()) / 2**20:,.1f} MiB = {parts}"

    layout = plan["layout"]
    if layout["ranks"] == 1:
        return {"Memory": breakdown(plan["memory_bytes"])}
    partition = f"{layout['replicas']} replica(s) of {layout['shards']} shard(s)"
    rows = {"Layout": f"{layout['ranks']} ranks at ZeRO stage {layout['zero_stage']}: {partition}"}
    if layout["expert"] > 1:
        rows["Experts"] = f"divided among groups of {layout['expert']} ranks"
    if layout["data"] == layout["ranks"]:
        return rows | {
            "Memory of a rank": breakdown(plan["memory_bytes"]),
            "Sent by a rank each step": breakdown(plan["bytes_sent_per_step"]),
        }
    zero = f"ZeRO stage {layout['zero_stage']}" + f" in {layout['shards']} shards" * (layout["shards"] > 1)
    rows["Layout"] = (
        f"{layout['ranks']} ranks, as {ParallelDims(*(layout[axis] for axis in AXES))}, at {zero}"
    )
    if layout["pipeline"] > 1:
        rows |= {f"Stage {number}": parts for number, parts in enumerate(layout["stages"])}
        rows["Pipeline bubble"] = f"{layout['pipeline_bubble']:.0%} of each step"
    for title, key in (("Memory of", "memory_bytes"), ("Sent each step by", "bytes_sent_per_step")):
        ranks_by_text: dict[str, list[int]] = {}
        for rank in plan["ranks"]:
            ranks_by_text.setdefault(breakdown(rank[key]), []).append(rank["rank"])
        rows |= {f"{title} {_ranks(ranks)}": text for text, ranks in ranks_by_text.items()}
    return rows


def _ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"ranks {ranks[0]}-{ranks[-1]}"
    return f"ranks {', '.join(map(str, ranks[:4]))}" + (f" and {len(ranks) - 4} more" if ranks[4:] else "")


def _batch_rows(batches: dict[str, Any], ranks: int) -> dict[str, str]:
    sizes = batches["micro_batches_per_step"]
    rule = (
        batches["set_by"]
        if batches["set_by"] != "accum_count"
        else f"accum_count x {ranks} data-parallel rank(s)"
    )
    step = f"{', then '.join(map(str, sizes))} micro-batch(es), set by {rule}"
    source = f"{batches['source_tokens']:,.0f} source and " if batches["source_tokens"] else ""
    rows = {"Step": f"{step}; about {batches['target_tokens'] * sizes[0]:,.0f} target tokens"}
    rows["Micro-batch"] = (
        f"about {batches['rows']:,.0f} rows, {source}{batches['target_tokens']:,.0f} target tokens"
    )
    if batches["supervised_tokens"] < batches["target_tokens"]:
        rows["Micro-batch"] += f", of which {batches['supervised_tokens']:,.0f} carry loss"
    return rows | {"Epoch": f"about {batches['steps_per_epoch']:,.0f} steps"}


def merge_plan_lines(report: dict[str, Any]) -> Iterator[str]:
    for tensor in report["tensors"]:
        values = tensor["parameters"]
        how = "a copy" if values is None else report["recipe"]["merge_method"]
        shared = {name: each for name, each in (values or {}).items() if not isinstance(each, list)}
        yield f"{tensor['name']} {tensor['shape']} {tensor['dtype']}: {how}{_format_parameters(shared)}"
        if tensor["base"]:
            yield f"  base {_origin(tensor['base'], tensor)}"
        for place, model in enumerate(tensor["models"]):
            per_model = {name: each[place] for name, each in (values or {}).items() if isinstance(each, list)}
            yield f"  from {_origin(model, tensor)}{_format_parameters(per_model)}"
    size = f"{len(report['tensors'])} tensors, {report['bytes'] / 1e6:,.1f} MB"
    yield f"# A {_LAYOUTS[report['layout']]} model of {size}. Nothing was written."


def _origin(origin: dict[str, str], tensor: dict[str, Any]) -> str:
    return origin["model"] + ("" if origin["tensor"] == tensor["name"] else f" ({origin['tensor']})")


def _format_parameters(values: dict[str, Any]) -> str:
    texts = (str(each).lower() if isinstance(each, bool) else f"{each:g}" for each in values.values())
    return "".join(f", {name} {text}" for name, text in zip(values, texts, strict=True))


def quantize_lines(report: dict[str, Any]) -> Iterator[str]:
    def change(figures: dict[str, Any], key: str, form: str, unit: float = 1) -> str:
        return " -> ".join(format(figures[f"{key}_{when}"] / unit, form) for when in ("before", "after"))

    rows = {
        "Output": f"{report['output']}, a {_LAYOUTS[report['layout']]} folder",
        "Size": f"{change(report, 'bytes', ',.2f', 1e6)} MB",
        "Bits per weight": f"{change(report, 'bits', '.2f')} ({report['layer_bits']:.2f} where quantized)",
    }
    if scores := report.get("eval"):
        rows["Perplexity"] = f"{change(scores, 'perplexity', '.3f')}, on {scores['tokens']:,} tokens"
        rows["Divergence"] = (
            f"{scores['divergence']:.4f} nats per token; top-1 agreement {scores['agreement']:.1f}%"
        )
        rows |= {"BLEU": change(scores, "bleu", ".2f")} if "bleu_after" in scores else {}
    return table(rows)
