"""Writes a GGUF file for llama.cpp, one tensor at a time."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.config.sections.inference import InferenceConfig
from trainkit.console import progress_bar
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.exporting.hf import checked_cast, with_rotary_halves
from trainkit.families.base import QKV, GGUFArchitecture
from trainkit.families.registry import FAMILIES
from trainkit.formats.hf.folder import hf_codec, hf_config, with_system_prompt
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import Weights
from trainkit.kernels.positions import rope_frequencies
from trainkit.specs.model import StackConfig
from trainkit.tokenization.hf_settings import PIPELINE_FILE
from trainkit.tokenization.sentencepiece import WORD_START

logger = logging.getLogger(__name__)

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_WORDS = _QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# llama.cpp's built-in pre-tokenizers, by their steps (see `_step_name`) and the BPE's `ignore_merges`.
_PRE_TOKENIZERS = {
    (("bytes and words",), False): "gpt-2",
    (("digits", "bytes and words"), False): "smollm",
    ((_QWEN2_WORDS, "bytes"), False): "qwen2",
    ((_LLAMA3_WORDS, "bytes"), True): "llama-bpe",
}

_OUTER = {
    "decoder.embeddings": "token_embd",
    "decoder.position_embeddings": "position_embd",
    "decoder.final_norm": "output_norm",
    "generator": "output",
}
_QUERY, _KEYS, _VALUES = QKV
_IN_BLOCK = {
    "self_attn_norm": "attn_norm",
    _QUERY: "attn_q",
    _KEYS: "attn_k",
    _VALUES: "attn_v",
    "self_attn.query_norm": "attn_q_norm",
    "self_attn.key_norm": "attn_k_norm",
    "self_attn.final_linear": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.gate_up_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


@dataclass(frozen=True)
class _LazyTensor:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def write_gguf(model: StoredModel, path: Path, type_name: str, *, original_base: bool) -> None:
    """Writes the file. `type_name` is ggml's, such as F16 or Q4_0."""
    try:
        import gguf
    except ImportError as error:
        raise UserError("GGUF needs trainkit's `gguf` extra (`pip install gguf`)") from error
    model = with_rotary_halves(model, original_base=original_base)
    description = model.description.folded
    if description.codec.translates:
        raise UserError("llama.cpp runs no translation model of this kind; choose --format ctranslate2")
    config, stack = hf_config(model.description), description.architecture.decoder
    family = FAMILIES[config["model_type"]]
    if (target := family.gguf) is None:
        supported = ", ".join(name for name, each in FAMILIES.items() if each.gguf)
        known = f"trainkit writes GGUF for {supported}, and not for {family.model_type}"
        raise UserError(f"{known}; choose --format hf, and convert that with llama.cpp's own script")
    if stack.mlp_activation_fn != target.activation:
        raise UserError(f"llama.cpp's {target.name} has no activation {stack.mlp_activation_fn}")
    writer = gguf.GGUFWriter(path, target.name)
    writer.add_name(Path(model.name.partition("@")[0]).name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if type_name == "F32" else f"MOSTLY_{type_name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, stack, description.architecture.n_positions or description.context_length)
    _add_sampling(writer, description.inference)
    _add_tokenizer(writer, gguf, hf_codec(description), description.inference.system_prompt)
    has_rope = description.architecture.position_encoding_type == "Rotary"
    tensors = _add_rope(writer, gguf, stack, target) if has_rope else {}
    tensors |= _tensors(model.weights(original_base=original_base), stack, target)
    types = {name: gguf.GGMLQuantizationType[each] for name, each in _types(tensors, type_name).items()}
    try:
        _write_tensors(writer, gguf, tensors, types)
    finally:
        writer.close()


def _add_shape(writer: Any, stack: StackConfig, positions: int) -> None:
    if 0 < stack.sliding_window < positions:
        positions = stack.sliding_window
        logger.warning(
            "llama.cpp has no sliding window for this family, so the context is %d tokens", positions
        )
    writer.add_context_length(positions)
    writer.add_block_count(stack.layers)
    writer.add_embedding_length(stack.hidden_size)
    writer.add_feed_forward_length(stack.transformer_ff)
    writer.add_head_count(stack.heads)
    writer.add_head_count_kv(stack.key_heads)
    writer.add_key_length(stack.head_width)
    writer.add_value_length(stack.head_width)
    add_eps = writer.add_layer_norm_rms_eps if stack.layer_norm == "rms" else writer.add_layer_norm_eps
    add_eps(stack.norm_eps)


def _add_sampling(writer: Any, config: InferenceConfig) -> None:
    """Writes every sampling setting, since llama.cpp's defaults are not neutral."""
    if config.strategy == "sample":
        writer.add_int32("general.sampling.top_k", config.top_k)
        writer.add_float32("general.sampling.top_p", config.top_p or 1)
        writer.add_float32("general.sampling.min_p", config.min_p)
        writer.add_float32("general.sampling.temp", config.temperature)
    if config.repetition_penalty != 1:
        writer.add_float32("general.sampling.penalty_repeat", config.repetition_penalty)
        writer.add_int32("general.sampling.penalty_last_n", -1)
    if config.stop_strings:
        logger.warning("The output drops inference.stop_strings, as GGUF has no key for them")


def _add_rope(writer: Any, gguf: Any, stack: StackConfig, target: GGUFArchitecture) -> dict[str, _LazyTensor]:
    """Writes the RoPE settings. Returns the tensor of frequency divisors, if the scaling needs one."""
    rope = stack.rope_config
    writer.add_rope_freq_base(rope.rotary_theta)
    writer.add_rope_dimension_count(stack.rotary_width)
    default = rope.model_copy(update=dict.fromkeys(("beta_fast", "beta_slow", "attention_factor")))
    is_custom = (default.yarn_turns, default.amplitude) != (rope.yarn_turns, rope.amplitude)
    if is_custom or (rope.scaling_type == "llama3" and not target.llama3_scaling):
        raise UserError(f"llama.cpp's {target.name} lacks these settings of {rope.scaling_type} scaling")
    if rope.scaling_type == "llama3":
        plain = rope.model_copy(update={"scaling_type": None})
        before, after = (
            rope_frequencies(each, stack.rotary_width, torch.device("cpu")) for each in (plain, rope)
        )
        return {"rope_freqs.weight": _LazyTensor(tuple(before.shape), lambda: before / after)}
    if rope.scaling_type:
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.scaling_type))
        writer.add_rope_scaling_factor(rope.scaling_factor)
    if rope.scaling_type == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope.original_max_position_embeddings)
    return {}


def _tensors(weights: Weights, stack: StackConfig, target: GGUFArchitecture) -> dict[str, _LazyTensor]:
    """The tensors by GGUF name."""
    block_tensors = {**_IN_BLOCK, **target.block_tensors}
    sources: dict[str, list[str]] = {}
    for name in (each for each in weights.meta_tensors if not each.startswith("estimator.")):
        module, _, kind = name.rpartition(".")
        if module not in _OUTER:
            _, _, layer, inner = module.split(".", 3)
            module = f"blk.{layer}.{block_tensors[inner]}"
        sources.setdefault(f"{_OUTER.get(module, module)}.{kind}", []).append(name)

    def read(names: list[str]) -> Tensor:
        fused = torch.cat([weights.read(each).float() for each in names])
        must_interleave = target.interleaved_rope and not stack.rope_config.rotary_interleave
        if must_interleave and (_QUERY in names[0] or _KEYS in names[0]):
            return fused.unflatten(0, (-1, 2, stack.head_width // 2)).transpose(1, 2).flatten(0, 2)
        return fused

    shapes = {
        name: torch.cat([weights.meta_tensors[each] for each in parts]).shape
        for name, parts in sources.items()
    }
    return {name: _LazyTensor(tuple(shapes[name]), partial(read, parts)) for name, parts in sources.items()}


def _types(tensors: dict[str, _LazyTensor], wanted: str) -> dict[str, str]:
    """Each tensor's ggml type."""
    types, unaligned = {}, []
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    for name, tensor in tensors.items():
        types[name] = wanted
        if len(tensor.shape) == 1 or name.startswith("position_embd"):
            types[name] = "F32"
        elif wanted.startswith("Q") and tensor.shape[1] % 32:
            types[name] = "F16"
            unaligned.append(name)
        elif wanted == "Q4_0" and name == head:
            types[name] = "Q8_0"  # The head suffers most in 4 bits.
    if unaligned:
        message = "%d tensor(s), such as %s, stay in f16: 32 does not divide their width"
        logger.warning(message, len(unaligned), unaligned[0])
    return types


def _write_tensors(writer: Any, gguf: Any, tensors: dict[str, _LazyTensor], types: dict[str, Any]) -> None:
    sizes = {}
    for name, tensor in tensors.items():
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, types[name])
        sizes[name] = int(np.prod(shape))
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), sizes[name], types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with progress_bar("Exporting", sum(sizes.values())) as advance:
        for name in tensors:
            read = checked_cast(
                lambda name: tensors[name].read(), torch.float16 if types[name].name == "F16" else None
            )
            writer.write_tensor_data(gguf.quantize(read(name).numpy(), types[name]))
            advance(sizes[name])


def _add_tokenizer(writer: Any, gguf: Any, codec: HFCodec, system_prompt: str | None) -> None:
    """Writes the tokens, merges and pre-tokenizer, unless llama.cpp would tokenize differently."""
    pipeline = json.loads(codec.tokenizer.files().get(PIPELINE_FILE, b"{}"))
    model, tokens = pipeline.get("model", {}), codec.output_vocabulary.tokens
    steps = _steps(pipeline.get("pre_tokenizer"), "pretokenizers")
    normalizers = _steps(pipeline.get("normalizer"), "normalizers")
    pre_tokenizer = _PRE_TOKENIZERS.get((steps, bool(model.get("ignore_merges"))))
    has_pieces = model.get("byte_fallback") and {*normalizers, *steps} <= {"space first", "spaces"}
    if model.get("type") != "BPE" or not (has_pieces or (pre_tokenizer and normalizers in ((), ("NFC",)))):
        known = "GPT-2's, SmolLM's, Qwen's, Llama 3's, and SentencePiece's BPE with byte fallback"
        raise UserError(f"llama.cpp would tokenize differently from this tokenizer; trainkit writes {known}")
    merges = [each.split(" ") if isinstance(each, str) else each for each in model.get("merges", [])]
    writer.add_tokenizer_model("gpt2" if pre_tokenizer else "llama")
    writer.add_tokenizer_pre(pre_tokenizer or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(list(_token_types(codec, gguf.TokenType, has_bytes=not pre_tokenizer)))
    if pre_tokenizer:
        writer.add_token_merges([" ".join(each) for each in merges])
    else:
        # llama.cpp joins the pair whose piece scores highest, which must be the earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(each, len(merges))) for each in tokens])
        writer.add_add_space_prefix("space first" in (*normalizers, *steps))
    _add_special_ids(writer, codec)
    if templates := with_system_prompt(codec.tokenizer.chat_templates, system_prompt):
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])


def _add_special_ids(writer: Any, codec: HFCodec) -> None:
    tokenizer, (end, *other_ends) = codec.tokenizer, codec.end_ids
    start = tokenizer.start_id if codec.start_id is not None else tokenizer.bos_id
    ids = {"bos": start, "eos": end, "unk": tokenizer.unk_id, "pad": tokenizer.pad_id}
    for role, index in (*ids.items(), *zip(("eot", "eom"), other_ends, strict=False)):
        if index is not None and index < len(codec.output_vocabulary.tokens):
            getattr(writer, f"add_{role}_token_id")(index)
    writer.add_add_bos_token(codec.start_id is not None)
    writer.add_add_eos_token(False)


def _token_types(codec: HFCodec, kinds: Any, *, has_bytes: bool) -> Iterator[int]:
    tokenizer, vocabulary = codec.tokenizer, codec.output_vocabulary
    fillers = set(vocabulary.filler_ids())
    for index, token in enumerate(vocabulary.tokens):
        if index in fillers:
            yield kinds.UNUSED
        elif index == vocabulary.unknown_id:
            yield kinds.UNKNOWN
        elif index in tokenizer.added_ids:
            yield kinds.CONTROL if index in tokenizer.special_ids else kinds.USER_DEFINED
        else:
            yield kinds.BYTE if has_bytes and len(token) == 6 and token.startswith("<0x") else kinds.NORMAL


def _steps(part: dict[str, Any] | None, key: str) -> tuple[str, ...]:
    return () if part is None else tuple(map(_step_name, part.get(key, [part])))


def _step_name(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes and words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
            return str(pattern)
        case {"type": "Metaspace", "prepend_scheme": scheme} if step["replacement"] == WORD_START:
            return "spaces" if scheme == "never" else "space first"
        case {"type": "Prepend"} if step["prepend"] == WORD_START:
            return "space first"
        case {"type": "Replace", "pattern": {"String": " "}} if step["content"] == WORD_START:
            return "spaces"
    return str(step["type"])
