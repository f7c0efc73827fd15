"""eole's ways to pass options: recipe keys as flags, and the keys of its inference files."""

import logging
from collections.abc import Sequence
from typing import Any

from trainkit.errors import UserError
from trainkit.formats.opening import StoredModel, open_model

logger = logging.getLogger(__name__)

# These keys affect how eole computes or reports an output, not the output itself.
IDLE_IN_PREDICTION = {
    "self_attn_backend": "prediction picks its own kernel",
    "report_time": "prediction prints its outputs alone",
    "verbose": "prediction prints its outputs alone",
    "log_file": "prediction prints its outputs alone",
    "share_vocab": "the vocabulary comes with the model",
}
_ONE_DEVICE = "prediction uses one device; CUDA_VISIBLE_DEVICES picks which GPU that is"


def open_quietly(model: str, base: str | None) -> StoredModel:
    """Open a model to check options against it. It logs nothing, since the command opens it again."""
    logging.disable(logging.WARNING)
    try:
        return open_model(model, base)
    finally:
        logging.disable(logging.NOTSET)


def as_overrides(arguments: Sequence[str] | None) -> list[str]:
    """`--seed 3` becomes `seed=3`, a flag with several values a list, and one with none `true`."""
    overrides: list[str] = []
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for argument in arguments or ():
        if argument.startswith("--"):
            key, _, value = argument.removeprefix("--").partition("=")
            values = flags[key.replace("-", "_")] = [value] if value else []
        elif values is None or "=" in argument:
            overrides.append(argument)
            values = None
        else:
            values.append(argument)
    for key, values in flags.items():
        text = f"[{', '.join(values)}]" if len(values) > 1 else values[0] if values else "true"
        overrides.append(f"{key}={text}")
    return overrides


def take_device_keys(options: dict[str, Any], flags: dict[str, Any]) -> None:
    """Replace `gpu`, `gpu_ranks` and `world_size` with the `device` that they ask for."""
    size, gpu, ranks = (options.pop(key, None) for key in ("world_size", "gpu", "gpu_ranks"))
    if str(size or 1) != "1":
        raise UserError(f"world_size is {size}, but {_ONE_DEVICE}")
    ranks = ranks if isinstance(ranks, list) else [] if ranks is None else [ranks]
    named = set(map(str, ranks if gpu is None else [gpu]))
    if named not in (set(), {"0"}, {"-1"}) or (gpu is not None and "device" in flags):
        raise UserError(f"gpu and gpu_ranks take 0, or -1 for the CPU, without --device: {_ONE_DEVICE}")
    if named:
        options["device"] = "cuda" if named == {"0"} else "cpu"


def take_idle_keys(options: dict[str, Any]) -> None:
    for key, reason in IDLE_IN_PREDICTION.items():
        if str(options.pop(key, None)).lower() not in ("none", "false"):
            logger.warning("%s has no effect: %s", key, reason)


def unlist_model_path(options: dict[str, Any]) -> None:
    if isinstance(paths := options.get("model_path"), list):
        if len(paths) != 1:
            raise UserError(f"model_path lists {len(paths)} models; name one, as ensembles are not offered")
        options["model_path"] = paths[0]


def take_transforms(options: dict[str, Any]) -> list[str] | None:
    """Turn prefixes and suffixes into decoding keys. Return the file's list of transforms, if any."""
    configs, names = options.pop("transforms_configs", {}), options.pop("transforms", None)
    if not isinstance(configs, dict) or not all(isinstance(each, dict) for each in configs.values()):
        raise UserError("transforms_configs must hold a mapping of options for each transform")
    for name, values in configs.items():
        if name in ("prefix", "suffix"):
            options |= values
        else:
            logger.warning("transforms_configs.%s has no effect: the model brings its own", name)
    options.pop("tgt_file_prefix", None)  # A target's prefix is always forced.
    return None if names is None else [str(each) for each in (names if isinstance(names, list) else [names])]


def check_same_transforms(model: str, listed: list[str], base: str | None) -> None:
    """eole would apply the list instead of the model's. trainkit never does, so the two must match."""
    from trainkit.config.sections.transforms import acts_outside_training

    saved = open_quietly(model, base).description.codec.transforms
    if set(filter(acts_outside_training, listed)) != set(saved):
        problem = (
            f"transforms lists [{', '.join(listed)}], but {model} reads its input with [{', '.join(saved)}]"
        )
        raise UserError(f"{problem}; leave it out, and give the model what those take")
