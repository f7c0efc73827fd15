"""Reads and writes the `quantization_config` of a Hugging Face folder."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trainkit.errors import UserError
from trainkit.families.registry import WeightMap, family_of, linear_weight_maps, weight_maps
from trainkit.formats.description import CONFIG_FILE
from trainkit.specs.modules import GENERATOR
from trainkit.specs.quantization import GROUP_BITS, PackingFormat, Quantization, Scheme

QUANTIZATION_KEY = "quantization_config"
# compressed-tensors' name for the tensors of each kind of scheme.
_FORMATS = {"groups": "pack-quantized", "fp8": "float-quantized", "w8a8": "int-quantized"}

_Schemes = dict[WeightMap, Scheme]


class _Unsupported(Exception):
    """Names a setting that trainkit does not implement."""


def split_config(config: Mapping[str, Any], where: str) -> tuple[Mapping[str, Any], Quantization | None]:
    """The config of the unquantized model, and how this one is quantized."""
    if not isinstance(config, Mapping) or not (section := config.get(QUANTIZATION_KEY)):
        return config, None
    plain = {key: value for key, value in config.items() if key != QUANTIZATION_KEY}
    # No format packs a stack of experts, so other tools leave those as they are.
    hf_modules = [each for each in linear_weight_maps(plain, where) if not each.stacked]
    layout, schemes = read_schemes(section, hf_modules, where)
    by_module = {module: scheme for weight_map, scheme in schemes.items() for module in weight_map.native}
    return plain, Quantization(layout=layout, schemes=by_module)


def read_schemes(section: Any, hf_modules: Sequence[WeightMap], where: str) -> tuple[PackingFormat, _Schemes]:
    """The schemes of those of the linear layers that the config's entry quantizes."""
    try:
        method = section.get("quant_method", "bitsandbytes")
        if method not in _READERS:
            raise _Unsupported(f"quant_method: {method} (it reads {', '.join(_READERS)})")
        return _READERS[method](section, hf_modules)
    except _Unsupported as error:
        raise UserError(
            f"{where}: {QUANTIZATION_KEY}: trainkit lacks {error}; use the unquantized model"
        ) from error
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        problem = f"lacks an entry, or has a wrong one ({str(error).splitlines()[0]})"
        raise UserError(f"{where}: {QUANTIZATION_KEY} {problem}; copy or download it again") from error


def _check_supported(section: Mapping[str, Any], **allowed: Sequence[Any]) -> None:
    for key, values in allowed.items():
        if (section.get(key) or None) not in values:
            raise _Unsupported(f"{key}: {str(section.get(key))[:60]}")


def is_within(module: str, names: Iterable[str]) -> bool:
    """Whether one of the names is a part of the module's path."""
    return any(f".{name}." in f".{module}." for name in names)


def _names(weight_map: WeightMap) -> list[str]:
    """A config may name a module as transformers holds it in memory, and not as it is stored."""
    if weight_map.native == (GENERATOR,):
        return list(dict.fromkeys([weight_map.hf, "lm_head"]))
    in_memory = weight_map.hf.replace("language_model.model.", "model.language_model.")
    return list(dict.fromkeys([weight_map.hf, in_memory]))


def _is_skipped(weight_map: WeightMap, skipped: Sequence[str]) -> bool:
    return any(is_within(name, skipped) for name in _names(weight_map))


def _read_bitsandbytes(
    section: Mapping[str, Any], hf_modules: Sequence[WeightMap]
) -> tuple[PackingFormat, _Schemes]:
    _check_supported(section, llm_int8_has_fp16_weight=[None])
    if not (section.get("load_in_8bit") or section.get("load_in_4bit")):
        raise ValueError("neither load_in_4bit nor load_in_8bit is set")
    kind = "int8" if section.get("load_in_8bit") else section.get("bnb_4bit_quant_type", "fp4")
    scheme = Scheme(kind=kind, bits=8 if kind == "int8" else 4)
    skipped = section.get("llm_int8_skip_modules")
    skipped = ["lm_head"] if skipped is None else skipped
    return "bitsandbytes", {each: scheme for each in hf_modules if not _is_skipped(each, skipped)}


def _read_awq(section: Mapping[str, Any], hf_modules: Sequence[WeightMap]) -> tuple[PackingFormat, _Schemes]:
    version = str(section.get("version") or section.get("format") or "gemm").lower()
    stated = {"bits": 4, "zero_point": True, **section, "version": version}
    _check_supported(stated, bits=[4], zero_point=[True], version=["gemm", "gemv"])
    scheme = Scheme(kind="groups", group_size=max(section.get("group_size", 128), 0))
    skipped = ["lm_head", *(section.get("modules_to_not_convert") or ())]
    layout: PackingFormat = "awq_gemm" if version == "gemm" else "awq_gemv"
    return layout, {each: scheme for each in hf_modules if not _is_skipped(each, skipped)}


def _read_compressed(
    section: Mapping[str, Any], hf_modules: Sequence[WeightMap]
) -> tuple[PackingFormat, _Schemes]:
    _check_supported(section, kv_cache_scheme=[None], transform_config=[None], sparsity_config=[None])
    by_target: dict[str, Scheme] = {}
    for group in section["config_groups"].values():
        scheme = _compressed_scheme(group)
        _check_supported({"format": group.get("format") or section["format"]}, format=[_FORMATS[scheme.kind]])
        by_target |= dict.fromkeys(group["targets"], scheme)
    # An exact name beats a pattern, which beats the class name.
    targets, schemes = sorted(by_target, key=lambda each: (each == "Linear", each.startswith("re:"))), {}
    for weight_map in hf_modules:
        if any(_is_targeted(name, weight_map) for name in section.get("ignore") or ()):
            continue
        if target := next((each for each in targets if _is_targeted(each, weight_map)), None):
            schemes[weight_map] = by_target[target]
    return "compressed-tensors", schemes


def _compressed_scheme(group: Mapping[str, Any]) -> Scheme:
    weights = {"symmetric": True, "type": "int", **group["weights"]}
    _check_supported(group, output_activations=[None])
    _check_supported(weights, actorder=[None, "weight", "static"])
    if not group.get("input_activations"):
        _check_supported(weights, type=["int"], num_bits=GROUP_BITS, strategy=["group", "channel"])
        size = weights["group_size"] if weights["strategy"] == "group" else 0
        return Scheme(
            kind="groups", bits=weights["num_bits"], group_size=size, symmetric=weights["symmetric"]
        )
    scheme = Scheme(kind="fp8" if weights["type"] == "float" else "w8a8", bits=8, symmetric=True)
    for part, wanted in _compressed_group(scheme).items():
        stated = {"symmetric": True, "type": "int", **group[part]}
        if key := next((key for key, value in wanted.items() if stated.get(key) != value), None):
            raise _Unsupported(f"{part} with {key}: {stated.get(key)}, beside quantized activations")
    return scheme


def _is_targeted(target: str, weight_map: WeightMap) -> bool:
    if target.startswith("re:"):
        return any(re.match(target[3:], name) for name in _names(weight_map))
    return target in _names(weight_map) or (target == "Linear" and not weight_map.transposed)


_READERS = {"bitsandbytes": _read_bitsandbytes, "compressed-tensors": _read_compressed, "awq": _read_awq}


def quantization_config(
    quantization: Quantization, config: Mapping[str, Any], type_name: str, *, double: bool
) -> dict[str, Any]:
    """The config's entry for a model whose blocks' linear layers are all quantized, and perhaps its head."""
    (head,) = (each for each in linear_weight_maps(config) if each.native == (GENERATOR,))
    carried = [
        f"{start}{each}" for each in family_of(config, CONFIG_FILE).carried for start in ("", "model.")
    ]
    hf_modules = [each for each in linear_weight_maps(config) if each.native[0] in quantization.schemes]
    schemes = {each: quantization.schemes[each.native[0]] for each in hf_modules}
    skipped = [*_names(head), *carried]
    if quantization.layout == "compressed-tensors":
        # transformers 4 and vLLM hold a router as a linear layer.
        routers = [each.hf for each in weight_maps(config) if each.native[0].endswith(".router")]
        patterns = [rf"re:{re.escape(each)}\." for each in carried]
        skipped = [*([] if head in schemes else _names(head)), *routers, *patterns]
    return config_entry(quantization.layout, schemes, skipped, type_name, double=double)


def config_entry(
    layout: PackingFormat, schemes: _Schemes, skipped: list[str], type_name: str, *, double: bool
) -> dict[str, Any]:
    """`skipped` names the linear layers that have no scheme."""
    first = next(iter(schemes.values()))
    if layout == "compressed-tensors":
        return _compressed_config(schemes, skipped)
    if layout != "bitsandbytes":
        version, size = layout.removeprefix("awq_"), first.group_size or -1
        awq = {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": version}
        return awq if skipped == ["lm_head"] else {**awq, "modules_to_not_convert": skipped}
    section: dict[str, Any] = {
        "load_in_8bit": True,
        "llm_int8_threshold": 6.0,
        "llm_int8_has_fp16_weight": False,
    }
    if first.kind != "int8":
        section = {"quant_type": first.kind, "use_double_quant": double, "compute_dtype": type_name}
        section = {"load_in_4bit": True} | {f"bnb_4bit_{key}": value for key, value in section.items()}
    return {"quant_method": "bitsandbytes", **section, "llm_int8_skip_modules": skipped}


def _targets(schemes: _Schemes) -> list[tuple[Scheme, list[str]]]:
    """Each group's scheme and targets. transformers finds the experts' one by a pattern that names them."""
    if len(set(schemes.values())) == 1:
        return [(next(iter(schemes.values())), ["Linear"])]
    experts = [each for each in schemes if ".experts." in each.hf]
    dense: dict[Scheme, list[str]] = {}
    for weight_map in (each for each in schemes if ".experts." not in each.hf):
        first, *others = names = _names(weight_map)
        pattern = f"re:({'|'.join(map(re.escape, names))})$"
        dense.setdefault(schemes[weight_map], []).append(pattern if others else first)
    targets = [(scheme, names if len(dense) > 1 else ["Linear"]) for scheme, names in dense.items()]
    if experts:
        layers = "|".join(dict.fromkeys(each.hf.rpartition(".")[2] for each in experts))
        targets.append((schemes[experts[0]], [rf"re:.*\.experts\.\d+\.({layers})$"]))
    return targets


def _compressed_group(scheme: Scheme) -> dict[str, dict[str, Any]]:
    kind = {
        "num_bits": scheme.bits,
        "type": "float" if scheme.kind == "fp8" else "int",
        "symmetric": scheme.symmetric,
    }
    sizes = {"strategy": "group", "group_size": scheme.group_size} if scheme.group_size else {}
    inputs = {"input_activations": kind | {"strategy": "token", "dynamic": True}}
    return {"weights": kind | {"strategy": "channel"} | sizes, **(inputs if scheme.rounds_inputs else {})}


def _compressed_config(schemes: _Schemes, ignored: list[str]) -> dict[str, Any]:
    groups = {
        f"group_{number}": {"targets": targets, **_compressed_group(scheme)}
        for number, (scheme, targets) in enumerate(_targets(schemes))
    }
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMATS[next(iter(schemes.values())).kind],
        "quantization_status": "compressed",
        "ignore": ignored,
        "config_groups": groups,
    }
