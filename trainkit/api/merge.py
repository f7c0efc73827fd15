"""`merge`: turns flags or a file into a merge recipe and runs it, or extracts a LoRA adapter."""

import logging
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.api.merge_search import SearchData, best_merge
from trainkit.api.models import Name, check_disk_space, check_output, dtype_name, parse_device
from trainkit.config.merge import MergeRequest
from trainkit.errors import UserError
from trainkit.formats.opening import StoredModel, open_model
from trainkit.merging.methods import METHODS, why_no_method
from trainkit.runs.folder import RunFolder
from trainkit.specs.backend import require_native
from trainkit.storage import replacing_folder

if TYPE_CHECKING:
    import torch

    from trainkit.merging.plan import Entry

logger = logging.getLogger(__name__)


def merge(
    models: Name | Sequence[Name] = (),
    output: Name | None = None,
    *,
    method: str | None = None,
    config: Name | None = None,
    base: Name | None = None,
    weights: Sequence[float] | None = None,
    density: float | Sequence[float] | None = None,
    parameters: Mapping[str, Any] | None = None,
    last: int | None = None,
    extract_lora: int | None = None,
    search: bool = False,
    src: Name | Sequence[Name] = (),
    tgt: Name | Sequence[Name] = (),
    metrics: str | None = None,
    budget: int | None = None,
    fields: Mapping[str, str] | None = None,
    window: int | None = None,
    dtype: str | None = None,
    tokenizer: str | None = None,
    chat_template: str | None = None,
    seed: int | None = None,
    allow_mismatch: bool = False,
    backend: str = "auto",
    device: str = "auto",
    dry_run: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Merge `models` by `method` (linear by default), or as the YAML file `config` says, into `output`.

    `parameters` are the method's other parameters; a list has a value for each model. `last` takes a run's
    last checkpoints. `extract_lora` makes an adapter of that rank from one model and its `base`. `search`
    tries up to `budget` merges, and keeps the one with the lowest loss on `src` and `tgt`, read as `evaluate`
    does, on that `backend`. Given one of `evaluate`'s `metrics`, it keeps the best by that instead.

    Returns `output`, `layout`, `bytes`, the `recipe`, and `tensors`: each one's `name`, `shape`, `dtype`, and
    the `models`, `base` and `parameters` that it is made from. A search adds its `trials`, each with its
    `loss` and score. An extraction gives `output`, `layout`, and the share of the difference that it `kept`.
    """
    names, base = _as_list(models), None if base is None else fspath(base)
    values = dict(parameters or {}) | _given(weight=weights, density=density)
    scoring = _given(src=_as_list(src), tgt=_as_list(tgt), budget=budget, fields=fields, window=window)
    scoring |= _given(metrics=metrics, backend=None if backend == "auto" else backend)
    choices = _given(
        out_dtype=dtype_name(dtype), tokenizer_source=tokenizer, chat_template=chat_template, seed=seed
    ) | _given(allow_mismatch=allow_mismatch)
    if output is None and (search or not dry_run):
        raise UserError("name the folder to write with --output")
    if extract_lora is not None:
        others = _given(method=method, config=config, last=last, search=search, dry_run=dry_run)
        choices.pop("out_dtype", None)
        _check_not_given(others | values | scoring | choices, "with --extract-lora")
        assert output is not None
        return _extract_adapter(names, base, extract_lora, Path(output), dtype, device, force)
    _check_not_given({} if search else scoring, "without --search")
    _check_not_given(_given(dry_run=dry_run and search), "with --search")
    if config is not None:
        flags = _given(MODEL=names, method=method, base=base, last=last) | values
        _check_not_given(flags, "with -c, as the file says what to merge")
        request = MergeRequest.read(Path(config), choices)
    elif not names:
        raise UserError("name the models to merge, or a merge recipe with -c")
    else:
        names = names if last is None else _last_steps(names, last)
        request = MergeRequest.of(_recipe_from_flags(names, method or "linear", base, values) | choices)
    folder, data = None if output is None else Path(output), SearchData(**scoring) if search else None
    return _run(request, folder, data, device, force, dry_run)


def _as_list(names: Name | Sequence[Name]) -> list[str]:
    return [fspath(names)] if isinstance(names, str | PathLike) else [fspath(each) for each in names]


def _given(**options: Any) -> dict[str, Any]:
    return {
        key: each for key, each in options.items() if each is not None and each is not False and each != []
    }


def _check_not_given(options: Mapping[str, Any], reason: str) -> None:
    if options:
        name = next(iter(options)).removesuffix("_source").replace("_", "-")
        raise UserError(f"{name} has no effect {reason}; leave it out")


def _recipe_from_flags(
    models: Sequence[str], name: str, base: str | None, parameters: Mapping[str, Any]
) -> dict[str, Any]:
    """A list among `parameters` has a value for each model. Weights are 1 unless given."""
    if name not in METHODS:
        raise UserError(why_no_method(name))
    method = METHODS[name]
    if base and method.base == "unused":
        raise UserError(f"{name} has no base; leave out --base, or choose a method such as task_arithmetic")
    if base is None and method.base == "needed" and method.models == (1, 1) and len(models) == 2:
        base = models[0]
    shared: dict[str, Any] = {"weight": 1} if "weight" in method.parameters else {}
    shared |= {"t": 0.5} if name == "slerp" else {}
    entries: list[dict[str, Any]] = [{"model": each} for each in models]
    for key, value in parameters.items():
        values = list(value) if isinstance(value, list | tuple) else [value]
        is_shared = len(values) == 1 and (key != "weight" or not isinstance(value, list | tuple))
        # A parameter that the method lacks is reported later as unknown, not here for its count.
        if is_shared or (values and key not in method.parameters):
            shared[key] = values[0]
            continue
        # The base takes no value, even if it is named among the models.
        merged = [each for each in entries if not (base and _is_same(each["model"], base))]
        if len(values) != len(merged):
            raise UserError(f"{key} has {len(values)} value(s) for {len(merged)} model(s); give one for each")
        shared.pop(key, None)
        for entry, item in zip(merged, values, strict=True):
            entry.setdefault("parameters", {})[key] = item
    return {"merge_method": name, "base_model": base, "models": entries, "parameters": shared or None}


def _is_same(one: str, other: str) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _last_steps(models: Sequence[str], count: int) -> list[str]:
    """A run's last checkpoints, oldest first."""
    if len(models) != 1:
        raise UserError("--last takes one run folder")
    run = RunFolder(Path(models[0]).expanduser())
    if not (steps := run.steps()):
        raise UserError(f"{run.path} is not a run folder with checkpoints, which --last needs")
    if not 0 < count <= len(steps):
        has = f"{run.path} has {len(steps)} checkpoint(s), of steps {', '.join(map(str, steps[-20:]))}"
        raise UserError(f"--last is {count}, but {has}; training.keep_checkpoint says how many are kept")
    return [str(run.step_folder(step)) for step in steps[-count:]]


def _run(
    request: MergeRequest,
    folder: Path | None,
    data: SearchData | None,
    device: str,
    force: bool,
    dry_run: bool,
) -> dict[str, Any]:
    from trainkit.api.merge_layout import is_publishable, write_published
    from trainkit.merging.prepare import prepare

    torch_device = parse_device(device, "`merge`")
    output, trials = prepare(request, searches=data is not None), dict[str, Any]()
    is_converted = is_publishable(output)
    if folder:
        files = [request.file, *([*data.src, *data.tgt] if data else [])]
        named = [Path(each).expanduser().resolve() for each in files if each]
        check_output(folder, [*output.plan.inputs.folders, *named], force)
        check_disk_space(folder, output.nbytes * (1 + is_converted))
        if data:
            output, trials = best_merge(output, data, folder, device)
        if not dry_run:
            with replacing_folder(folder) as draft:
                if is_converted:
                    is_converted = write_published(output, folder, draft, torch_device)
                else:
                    output.write(draft, torch_device)
    return {
        "output": None if dry_run else str(folder),
        "layout": "hf" if output.is_hf or is_converted else "trainkit",
        "bytes": output.nbytes,
        "recipe": output.plan.request.values(),
        "tensors": [_describe(each) for each in output.plan.entries],
        **trials,
    }


def _describe(entry: "Entry") -> dict[str, Any]:
    def origin(ingredient: Any) -> dict[str, str]:
        return {"model": ingredient.source.label, "tensor": ingredient.name}

    return {
        "name": entry.name,
        "shape": list(entry.meta.shape),
        "dtype": str(entry.meta.dtype).removeprefix("torch."),
        "models": [origin(each) for each in entry.models],
        "base": entry.base and origin(entry.base),
        "parameters": entry.values,
    }


def _extract_adapter(
    names: Sequence[str],
    base: str | None,
    rank: int,
    folder: Path,
    dtype: str | None,
    device: str,
    force: bool,
) -> dict[str, Any]:
    """Write a PEFT adapter for a Hugging Face base, and a native one for any other."""
    if len(names) != 1 or not base:
        raise UserError("--extract-lora takes one model, and the --base that it was trained from")
    if rank < 1:
        raise UserError("--extract-lora takes the adapter's rank, which must be at least 1")
    import torch

    from trainkit.exporting.peft import write_peft_adapter
    from trainkit.merging.extraction import extract

    torch_dtype = getattr(torch, dtype_name(dtype) or "float32")
    model, frozen = open_model(names[0]).generative("become an adapter"), open_model(base)
    for each in (model, frozen):
        require_native(each.description.architecture, "--extract-lora", "train an adapter in its place")
    check_output(folder, [*model.folders, *frozen.folders], force)
    extraction = extract(model, frozen, rank, parse_device(device, "`merge`"))
    meta_tensors = extraction.adapter.native_weights().meta_tensors
    check_disk_space(folder, sum(each.to(torch_dtype).nbytes for each in meta_tensors.values()))
    write = write_peft_adapter if frozen.is_hf else _write_native_adapter
    with replacing_folder(folder) as draft:
        write(extraction.adapter, draft, torch_dtype)
    logger.info("Rank %d keeps %.1f%% of the linear layers' squared difference", rank, 100 * extraction.kept)
    return {"output": str(folder), "layout": "peft" if frozen.is_hf else "trainkit", "kept": extraction.kept}


def _write_native_adapter(adapter: StoredModel, folder: Path, dtype: "torch.dtype") -> None:
    from trainkit.exporting.hf import checked_cast
    from trainkit.formats.tensor_files import write_streamed
    from trainkit.formats.weights import ADAPTER_FILE

    weights = adapter.native_weights()
    meta_tensors = {name: each.to(dtype) for name, each in weights.meta_tensors.items()}
    read = checked_cast(weights.read, dtype)
    write_streamed(folder / ADAPTER_FILE, meta_tensors, (read(name).to(dtype) for name in meta_tensors))
    adapter.description.write(folder)
