"""The `merge` command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import trainkit
from trainkit.cli import rendering
from trainkit.cli.flags import MODEL_HELP, AsJson, Device, Fields, Force, columns, option
from trainkit.errors import UserError
from trainkit.merging.methods import METHODS


def merge(
    models: Annotated[list[str] | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    output: Annotated[Path | None, option("OUT", "The folder to write.", "--output", "-o")] = None,
    method: Annotated[str | None, option("NAME", f"One of {', '.join(METHODS)}. Default: linear.")] = None,
    config: Annotated[
        Path | None, option("FILE", "A merge recipe, in mergekit's YAML.", "--config", "-c")
    ] = None,
    base: Annotated[str | None, option("MODEL", "The model that the others were fine-tuned from.")] = None,
    weights: Annotated[str | None, option("LIST", "One for each model, as in 1,2. Default: 1 each.")] = None,
    density: Annotated[
        str | None, option("LIST", "The fraction of each task vector to keep: one value, or one per model.")
    ] = None,
    t: Annotated[float | None, option("X", "slerp: 0 is the base and 1 the other model.", "--t")] = None,
    normalize: Annotated[bool | None, typer.Option(help="Divide by the sum of the weights.")] = None,
    parameter: Annotated[
        list[str] | None, option("NAME=LIST", "Another parameter, as in lambda=0.8.", "--parameter", "-p")
    ] = None,
    last: Annotated[int | None, option("N", "Average the last N checkpoints of a run.")] = None,
    extract_lora: Annotated[
        int | None, option("RANK", "Write the model's difference from --base as an adapter.")
    ] = None,
    search: Annotated[
        bool, typer.Option("--search", help="Pick weights and densities by loss on --src.")
    ] = False,
    src: Annotated[
        list[str] | None, option("FILE", "Validation data for --search. It may be repeated.")
    ] = None,
    tgt: Annotated[list[str] | None, option("FILE", "The translations or replies of each --src.")] = None,
    budget: Annotated[int | None, option("N", "How many merges --search may try. Default: 20.")] = None,
    fields: Fields = None,
    window: Annotated[int | None, option("N", "Score --src as running text, in windows of N tokens.")] = None,
    dtype: Annotated[str | None, option("NAME", "fp32, bf16 or fp16. Default: the inputs' widest.")] = None,
    tokenizer: Annotated[
        str | None, option("SOURCE", "Align embeddings to the vocabulary of: union, base or a model.")
    ] = None,
    chat_template: Annotated[
        str | None, option("NAME", "auto, alpaca, chatml, exaone, llama3, mistral, or Jinja text.")
    ] = None,
    seed: Annotated[int | None, option("N", "For the random methods. Default: 0.")] = None,
    allow_mismatch: Annotated[
        bool, typer.Option("--allow-mismatch", help="Merge models whose settings differ, under the base's.")
    ] = False,
    device: Device = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything, and print the sources of each tensor.")
    ] = False,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Merge models, average a run's checkpoints, or extract a LoRA adapter."""
    listed = {"weight": weights, "density": density}
    pairs = [f"{name}={text}" for name, text in listed.items() if text is not None]
    pairs += [f"{name}={value}" for name, value in (("t", t), ("normalize", normalize)) if value is not None]
    report = trainkit.merge(
        models or (),
        output,
        method=method,
        config=config,
        base=base,
        parameters=_parameters([*pairs, *(parameter or ())]),
        last=last,
        extract_lora=extract_lora,
        search=search,
        src=src or (),
        tgt=tgt or (),
        budget=budget,
        fields=columns(fields),
        window=window,
        dtype=dtype,
        tokenizer=tokenizer,
        chat_template=chat_template,
        seed=seed,
        allow_mismatch=allow_mismatch,
        device=device or "auto",
        dry_run=dry_run,
        force=force,
    )
    rendering.show(
        [json.dumps(report)] if as_json else _plan_lines(report) if dry_run else [report["output"]]
    )


def _parameters(pairs: list[str]) -> dict[str, list[str]]:
    parameters: dict[str, list[str]] = {}
    for pair in pairs:
        name, equals, text = (each.strip() for each in pair.partition("="))
        if not (name and equals) or name in parameters:
            raise UserError(f"`{pair}`: give each parameter once, as in --parameter lambda=0.8")
        parameters[name] = [each.strip() for each in text.split(",")]
    return parameters


def _plan_lines(report: dict[str, Any]) -> Iterator[str]:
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
    layout = "Hugging Face" if report["layout"] == "hf" else "trainkit"
    size = f"{len(report['tensors'])} tensors, {report['bytes'] / 1e6:,.1f} MB"
    yield f"# A {layout} model of {size}. Nothing was written."


def _origin(origin: dict[str, str], tensor: dict[str, Any]) -> str:
    return origin["model"] + ("" if origin["tensor"] == tensor["name"] else f" ({origin['tensor']})")


def _format_parameters(values: dict[str, Any]) -> str:
    texts = (str(each).lower() if isinstance(each, bool) else f"{each:g}" for each in values.values())
    return "".join(f", {name} {text}" for name, text in zip(values, texts, strict=True))
