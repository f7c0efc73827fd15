"""A Hugging Face `quantization_config`, read and written."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainkit.config.layers import GENERATOR
from trainkit.config.quantization import PackingFormat, Quantization, Scheme
from trainkit.errors import UserError
from trainkit.formats.families import WeightMap, linear_weight_maps

KEY = "quantization_config"
_PACKED = "pack-quantized"

Schemes = dict[WeightMap, Scheme]


class _Lacking(Exception):
    """Names a setting that trainkit does not implement."""


def split_config(config: Mapping[str, Any], where: str) -> tuple[Mapping[str, Any], Quantization | None]:
    """The config of the unquantized model, and how this one is quantized."""
    if not isinstance(config, Mapping) or not (own := config.get(KEY)):
        return config, None
    plain = {key: value for key, value in config.items() if key != KEY}
    links = linear_weight_maps(plain, where)
    try:
        method = own.get("quant_method", "bitsandbytes")
        if method not in _READERS:
            raise _Lacking(f"quant_method: {method} (it reads {', '.join(_READERS)})")
        layout, schemes = _READERS[method](own, links)
    except _Lacking as error:
        raise UserError(f"{where}: {KEY}: trainkit lacks {error}; use the unquantized model") from error
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        fault = f"lacks an entry, or has a wrong one ({str(error).splitlines()[0]})"
        raise UserError(f"{where}: {KEY} {fault}; copy or download it again") from error
    by_module = {module: scheme for link, scheme in schemes.items() for module in link.native}
    return plain, Quantization(layout=layout, schemes=by_module)


def _require(section: Mapping[str, Any], **allowed: Sequence[Any]) -> None:
    for key, values in allowed.items():
        if (section.get(key) or None) not in values:
            raise _Lacking(f"{key}: {str(section.get(key))[:60]}")


def _converted(links: Sequence[WeightMap], skipped: Sequence[str]) -> list[WeightMap]:
    return [each for each in links if not any(f".{name}." in f".{each.published}." for name in skipped)]


def _read_bitsandbytes(own: Mapping[str, Any], links: Sequence[WeightMap]) -> tuple[PackingFormat, Schemes]:
    _require(own, llm_int8_has_fp16_weight=[None])
    if not (own.get("load_in_8bit") or own.get("load_in_4bit")):
        raise ValueError("neither load_in_4bit nor load_in_8bit is set")
    kind = "int8" if own.get("load_in_8bit") else own.get("bnb_4bit_quant_type", "fp4")
    scheme = Scheme(kind=kind, bits=8 if kind == "int8" else 4)
    skipped = own.get("llm_int8_skip_modules")
    return "bitsandbytes", dict.fromkeys(
        _converted(links, ["lm_head"] if skipped is None else skipped), scheme
    )


def _read_awq(own: Mapping[str, Any], links: Sequence[WeightMap]) -> tuple[PackingFormat, Schemes]:
    version = str(own.get("version") or own.get("format") or "gemm").lower()
    stated = {"bits": 4, "zero_point": True, **own, "version": version}
    _require(stated, bits=[4], zero_point=[True], version=["gemm", "gemv"])
    scheme = Scheme(kind="groups", group_size=max(own.get("group_size", 128), 0))
    skipped = ["lm_head", *(own.get("modules_to_not_convert") or ())]
    return "awq_gemm" if version == "gemm" else "awq_gemv", dict.fromkeys(_converted(links, skipped), scheme)


def _read_compressed(own: Mapping[str, Any], links: Sequence[WeightMap]) -> tuple[PackingFormat, Schemes]:
    _require(own, format=[_PACKED], kv_cache_scheme=[None], transform_config=[None], sparsity_config=[None])
    by_target: dict[str, Scheme] = {}
    for group in own["config_groups"].values():
        weights = {"symmetric": True, "type": "int", **group["weights"]}
        _require(group, input_activations=[None], output_activations=[None], format=[None, _PACKED])
        _require(weights, type=["int"], num_bits=[4, 8], strategy=["group", "channel"])
        _require(weights, actorder=[None, "weight", "static"])
        size = weights["group_size"] if weights["strategy"] == "group" else 0
        scheme = Scheme(
            kind="groups", bits=weights["num_bits"], group_size=size, symmetric=weights["symmetric"]
        )
        by_target |= dict.fromkeys(group["targets"], scheme)
    # A name goes before a pattern, and that before the class.
    targets, schemes = sorted(by_target, key=lambda each: (each == "Linear", each.startswith("re:"))), {}
    for link in (each for each in links if not any(_targets(name, each) for name in own.get("ignore") or ())):
        if target := next((each for each in targets if _targets(each, link)), None):
            schemes[link] = by_target[target]
    return "compressed-tensors", schemes


def _targets(target: str, link: WeightMap) -> bool:
    if target.startswith("re:"):
        return re.match(target[3:], link.published) is not None
    return target == link.published or (target == "Linear" and not link.transposed)


_READERS = {"bitsandbytes": _read_bitsandbytes, "compressed-tensors": _read_compressed, "awq": _read_awq}


def quantization_config(
    quantization: Quantization, config: Mapping[str, Any], type_name: str, *, double: bool
) -> dict[str, Any]:
    """For a model whose blocks' linear layers are all quantized, and whose head is not."""
    links = [each for each in linear_weight_maps(config) if each.native != (GENERATOR,)]
    schemes = {each: quantization.schemes[each.native[0]] for each in links}
    first = schemes[links[0]]
    if quantization.layout == "compressed-tensors":
        return _compressed_config(schemes)
    if quantization.layout != "bitsandbytes":
        version, size = quantization.layout.removeprefix("awq_"), first.group_size or -1
        return {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": version}
    own: dict[str, Any] = {"load_in_8bit": True, "llm_int8_threshold": 6.0, "llm_int8_has_fp16_weight": False}
    if first.kind != "int8":
        own = {"quant_type": first.kind, "use_double_quant": double, "compute_dtype": type_name}
        own = {"load_in_4bit": True} | {f"bnb_4bit_{key}": value for key, value in own.items()}
    return {"quant_method": "bitsandbytes", **own, "llm_int8_skip_modules": ["lm_head"]}


def _compressed_config(schemes: Schemes) -> dict[str, Any]:
    groups = {}
    for number, scheme in enumerate(kinds := dict.fromkeys(schemes.values())):
        names = [link.published for link, own in schemes.items() if own == scheme]
        sizes = {"strategy": "group", "group_size": scheme.group_size} if scheme.group_size else {}
        weights = {
            "num_bits": scheme.bits,
            "type": "int",
            "symmetric": scheme.symmetric,
            "strategy": "channel",
        }
        groups[f"group_{number}"] = {
            "targets": names if len(kinds) > 1 else ["Linear"],
            "weights": weights | sizes,
        }
    return {
        "quant_method": "compressed-tensors",
        "format": _PACKED,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": groups,
    }
