"""A plain transformer on padded [rows, length] tensors, written from the formulas to check the real one.

It shares no code with trainkit's model: it reads the weights by name, and builds full logits.
"""

import math
from functools import partial

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from trainkit.config.sections.model import ModelConfig
from trainkit.models.transformer import NativeModel
from trainkit.records import IGNORED, Batch

VOCABULARY = 23
START, END = 2, 3


def random_model(dtype=torch.float64, vocabulary=VOCABULARY, spread=0.3, **keys):
    """Every weight is random, norms too, so that none can be left out unnoticed."""
    config = ModelConfig(**{"layers": 2, "hidden_size": 16, "heads": 4, "transformer_ff": 24, **keys})
    model = NativeModel(config.resolved(), vocabulary, vocabulary).materialize(torch.device("cpu"), dtype)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.detach().normal_(1.0 if name.endswith("norm.weight") else 0.0, spread, generator=generator)
    return model


def make_batch(sources, targets):
    """`targets` are label lists. `sources` is None for a language model."""
    inputs = [token for labels in targets for token in [START, *(max(label, 0) for label in labels[:-1])]]
    flat = None if sources is None else np.concatenate(sources)
    lengths = None if sources is None else np.array([len(each) for each in sources])
    target_lengths = np.array([len(each) for each in targets])
    return Batch(flat, lengths, np.array(inputs), np.concatenate(targets), target_lengths, len(targets))


def random_batch(model, lengths=((5, 3), (1, 9), (7, 1), (4, 4), (12, 6)), seed=0):
    random = np.random.default_rng(seed)
    sources = [random.integers(4, VOCABULARY, size) for size, _ in lengths]
    targets = [random.integers(4, VOCABULARY, size) for _, size in lengths]
    return make_batch(sources if model.encoder else None, targets)


def _pad(flat, lengths, value=0):
    return pad_sequence(list(torch.from_numpy(flat).long().split(lengths.tolist())), True, value)


def padded_logits(model, batch):
    """[rows, longest target, vocabulary]"""
    weights = dict(model.named_parameters(remove_duplicate=False))
    states, cap = (
        padded_states(model, batch) * model.architecture.logit_scale,
        model.architecture.logit_softcap,
    )
    logits = states @ weights["generator.weight"].T + weights.get("generator.bias", 0)
    return cap * torch.tanh(logits / cap) if cap else logits


def padded_entropies(model, batch):
    """The decoder's mean entropy in each layer, under `self` and `context`. The batch has one row."""
    seen = {}
    padded_states(model, batch, seen)
    return {
        kind: [
            torch.special.entr(torch.stack(heads)).sum(-1).mean().item()
            for name, heads in seen.items()
            if kind in name
        ]
        for kind in ("self", "context")
    }


def padded_states(model, batch, seen=None):
    """[rows, longest target, hidden]. `seen` collects each of the decoder's attentions' weights."""
    weights, shape = dict(model.named_parameters(remove_duplicate=False)), model.architecture
    memory = memory_mask = None
    if shape.encoder:
        source = _pad(batch.source, batch.source_lengths)
        memory_mask = (torch.arange(source.shape[1]) < torch.from_numpy(batch.source_lengths)[:, None])[
            :, None
        ]
        memory = _Stack(weights, shape, "encoder").run(source, batch.source_lengths, memory_mask)
    inputs = _pad(batch.inputs, batch.target_lengths)
    causal = torch.ones(1, inputs.shape[1], inputs.shape[1], dtype=torch.bool).tril()
    return _Stack(weights, shape, "decoder", seen).run(
        inputs, batch.target_lengths, causal, memory, memory_mask
    )


def padded_loss(model, batch, smoothing=0.0):
    """The summed loss, the summed log loss, and the number of right guesses."""
    labels = _pad(batch.labels, batch.target_lengths, IGNORED)
    logits, labels = padded_logits(model, batch)[labels != IGNORED], labels[labels != IGNORED]
    wanted = torch.full_like(logits, smoothing / (logits.shape[1] - 1))
    wanted[torch.arange(len(labels)), labels] = 1 - smoothing
    loss = -(wanted * logits.log_softmax(-1)).sum()
    return (
        loss,
        functional.cross_entropy(logits, labels, reduction="sum"),
        (logits.argmax(-1) == labels).sum(),
    )


class _Stack:
    def __init__(self, weights, shape, name, seen=None):
        self.seen = {} if seen is None else seen
        self.weights = {
            key.removeprefix(f"{name}."): each for key, each in weights.items() if key.startswith(name)
        }
        self.config, self.encoding = getattr(shape, name), shape.position_encoding_type
        self.shift = shape.position_shift

    def run(self, tokens, lengths, mask, memory=None, memory_mask=None):
        config, hidden, length = self.config, self.embed(tokens), tokens.shape[1]
        hidden = self.norm(hidden, "embedding_norm") if config.embedding_norm else hidden
        near = (torch.arange(length)[:, None] - torch.arange(length)).abs() < config.sliding_window
        for number in range(config.layers):
            slides = config.sliding_window and number not in config.full_attention_layers
            rotates = self.encoding == "Rotary" and number not in config.nope_layers
            rotate = partial(self.rotate, lengths=lengths, slides=slides) if rotates else None
            sublayers = {
                "self_attn": partial(self.attend, mask=mask & near if slides else mask, rotate=rotate),
                "context_attn": partial(self.attend, source=memory, mask=memory_mask, rotate=None),
                "mlp": self.experts
                if config.num_experts and number not in config.dense_layers
                else self.feed_forward,
            }
            entering = hidden
            for path, sublayer in sublayers.items():
                if memory is not None or path != "context_attn":
                    read = entering if config.parallel_residual else hidden
                    hidden = self.residual(f"layers.{number}.{path}", sublayer, read, hidden)
        return hidden if config.norm_position == "post" else self.norm(hidden, "final_norm")

    def residual(self, name, sublayer, read, hidden):
        position, scale = self.config.norm_position, self.config.residual_scale
        if position == "post":
            return self.norm(hidden + scale * sublayer(name, read), f"{name}_norm")
        output = sublayer(name, read if position == "output" else self.norm(read, f"{name}_norm"))
        return hidden + scale * (output if position == "pre" else self.norm(output, f"{name}_output_norm"))

    def embed(self, tokens):
        width, length, scale = self.config.hidden_size, tokens.shape[1], self.config.embedding_scale
        embedded = self.weights["embeddings.weight"][tokens]
        if self.encoding == "Rotary":
            return embedded * (scale or 1)
        if self.encoding == "Learned":
            return embedded * (scale or 1) + self.weights["position_embeddings.weight"][self.shift :][:length]
        table, half = torch.zeros(length, width, dtype=embedded.dtype), width // 2
        for row, position in enumerate(range(self.shift, self.shift + length)):
            for index in range(half):
                if self.encoding == "SinusoidalInterleaved":
                    angle, columns = position / 10000 ** (2 * index / width), (2 * index, 2 * index + 1)
                elif self.encoding == "SinusoidalMarian":
                    angle, columns = position / 10000 ** (2 * index / width), (index, half + index)
                else:
                    angle, columns = position / 10000 ** (index / (half - 1)), (index, half + index)
                table[row, columns[0]], table[row, columns[1]] = math.sin(angle), math.cos(angle)
        return embedded * (scale or math.sqrt(width)) + table

    def norm(self, values, name):
        if self.config.layer_norm == "standard":
            values = values - values.mean(-1, keepdim=True)
        values = values / (values.square().mean(-1, keepdim=True) + self.config.norm_eps).sqrt()
        gain = self.weights[f"{name}.weight"] + (self.config.layer_norm == "gemma-rms")
        return values * gain + self.weights.get(f"{name}.bias", 0)

    def linear(self, values, name):
        return values @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def attend(self, name, hidden, mask, rotate, source=None):
        config, source = self.config, hidden if source is None else source
        width = config.head_dim or config.hidden_size // config.heads

        def heads(values, layer, norm=None):
            flat = self.linear(values, f"{name}.{layer}")
            split = flat if config.qk_norm_across_heads else flat.unflatten(-1, (-1, width))
            normed = self.norm(split, f"{name}.{norm}") if norm and getattr(config, norm) else split
            normed = normed.reshape(*flat.shape[:2], -1, width)
            return normed.clamp(-config.clip_qkv, config.clip_qkv) if config.clip_qkv else normed

        query, key = heads(hidden, "linear_query", "query_norm"), heads(source, "linear_keys", "key_norm")
        value, cap = heads(source, "linear_values"), config.attention_softcap
        if rotate:
            rope = config.rope_config
            spans = torch.arange(query.shape[1])[:, None, None] // rope.original_max_position_embeddings
            query, key = rotate(query) * (1 + rope.query_scaling_beta * torch.log(1 + spans)), rotate(key)
        outputs = []
        for head in range(config.heads):
            shared = head // (config.heads // (config.heads_kv or config.heads))
            scores = query[:, :, head] @ key[:, :, shared].transpose(1, 2)
            scores = scores * (config.attention_scale or 1 / math.sqrt(width))
            scores = cap * torch.tanh(scores / cap) if cap else scores
            self.seen.setdefault(name, []).append(scores.masked_fill(~mask, -1e30).softmax(-1))
            outputs.append(self.seen[name][-1] @ value[:, :, shared])
        return self.linear(torch.cat(outputs, -1), f"{name}.final_linear")

    def rotate(self, heads, lengths, slides):
        """Multiplies by one explicit rotation matrix for each row and position."""
        rope, length, width = self.config.rope_config, heads.shape[1], heads.shape[-1]
        turning, is_local = rope.rotary_dim or width, slides and rope.rotary_theta_local
        matrices = torch.eye(width, dtype=heads.dtype).repeat(len(heads), length, 1, 1)
        amplitude = rope.attention_factor or 1
        for pair in range(turning // 2):
            frequency = (rope.rotary_theta_local if is_local else rope.rotary_theta) ** (-2 * pair / turning)
            by_row = [frequency if is_local else _scaled(frequency, rope, pair, each) for each in lengths]
            angles = torch.tensor(by_row, dtype=heads.dtype)[:, None] * torch.arange(length)
            cosines, sines = amplitude * angles.cos(), amplitude * angles.sin()
            a, b = (2 * pair, 2 * pair + 1) if rope.rotary_interleave else (pair, pair + turning // 2)
            matrices[..., a, a], matrices[..., a, b] = cosines, -sines
            matrices[..., b, a], matrices[..., b, b] = sines, cosines
        return torch.einsum("rpij,rphj->rphi", matrices, heads)

    def experts(self, name, hidden):
        """Every expert reads every token, and all but the likeliest get a weight of 0."""
        shares = self.linear(hidden, f"{name}.router").softmax(-1)
        shares = shares * (shares >= shares.sort(-1).values[..., -self.config.num_experts_per_tok, None])
        shares = shares / shares.sum(-1, keepdim=True) if self.config.moe_renormalize else shares
        return sum(
            shares[..., number, None] * self.feed_forward(f"{name}.experts.{number}", hidden)
            for number in range(self.config.num_experts)
        )

    def feed_forward(self, name, hidden):
        inner, kind = self.linear(hidden, f"{name}.gate_up_proj"), self.config.mlp_activation_fn
        if kind == "relu":
            inner = inner.clamp(min=0)
        elif kind.endswith("gelu-tanh"):
            inner = inner / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (inner + 0.044715 * inner**3)))
        elif kind.endswith("gelu"):
            inner = inner / 2 * (1 + torch.erf(inner / math.sqrt(2)))
        else:
            inner = inner * inner.sigmoid()
        if kind.startswith("gated"):
            inner = inner * self.linear(hidden, f"{name}.up_proj")
        return self.linear(inner, f"{name}.down_proj")


def _scaled(frequency, rope, pair, length):
    wavelength, span = 2 * math.pi / frequency, rope.original_max_position_embeddings
    if rope.scaling_type == "longrope":
        return frequency / (rope.long_factor if length > span else rope.short_factor)[pair]
    if rope.scaling_type is None or (
        rope.scaling_type == "llama3" and wavelength < span / rope.high_freq_factor
    ):
        return frequency
    if rope.scaling_type == "linear" or wavelength > span / rope.low_freq_factor:
        return frequency / rope.scaling_factor
    blend = (span / wavelength - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return (1 - blend) * frequency / rope.scaling_factor + blend * frequency


ROTARY = {"position_encoding_type": "Rotary"}
VARIANTS = {
    "defaults": {},
    "tied": {"share_embeddings": True, "share_decoder_embeddings": True, "generator_bias": False},
    "biases": {
        "add_qkvbias": True,
        "add_final_linear_bias": True,
        "add_ffnbias": True,
        "mlp_activation_fn": "gelu",
    },
    "concat": {"position_encoding_type": "SinusoidalConcat", "mlp_activation_fn": "silu", "norm_eps": 0.1},
    "learned": {
        "embeddings": {"position_encoding_type": "Learned", "n_positions": 200},
        "mlp_activation_fn": "gelu-tanh",
    },
    "llama": {**ROTARY, "layer_norm": "rms", "mlp_activation_fn": "gated-silu", "heads_kv": 2},
    "head norms": {
        **ROTARY,
        "query_norm": True,
        "key_norm": True,
        "head_dim": 6,
        "mlp_activation_fn": "gated-gelu",
    },
    "half rotary": {
        **ROTARY,
        "head_dim": 8,
        "rope_config": {"rotary_interleave": False, "rotary_dim": 4, "rotary_theta": 50},
    },
    "linear rope": {**ROTARY, "rope_config": {"scaling_type": "linear", "scaling_factor": 3}},
    "llama3 rope": {
        **ROTARY,
        "head_dim": 16,
        "rope_config": {"scaling_type": "llama3", "original_max_position_embeddings": 40},
    },
    "window": {"sliding_window": 3, "heads_kv": 1},
    "post-norm": {
        "norm_position": "post",
        "embedding_norm": True,
        "position_encoding_type": "Learned",
        "n_positions": 200,
        "position_shift": 2,
    },
    "parallel": {"parallel_residual": True, "position_encoding_type": "SinusoidalMarian", "clip_qkv": 0.7},
    "capped": {
        **ROTARY,
        "layer_norm": "gemma-rms",
        "norm_position": "sandwich",
        "mlp_activation_fn": "gated-gelu-tanh",
        "attention_softcap": 2.0,
        "logit_softcap": 3.0,
        "sliding_window": 3,
        "full_attention_layers": [1],
        "rope_config": {"rotary_theta_local": 20, "scaling_type": "linear"},
    },
    "scaled": {
        **ROTARY,
        "norm_position": "output",
        "query_norm": True,
        "key_norm": True,
        "qk_norm_across_heads": True,
        "heads_kv": 2,
        "embedding_scale": 3.0,
        "attention_scale": 0.3,
        "residual_scale": 0.6,
        "logit_scale": 0.5,
        "nope_layers": [0],
        "rope_config": {"query_scaling_beta": 0.5, "original_max_position_embeddings": 3},
    },
    "experts": {"num_experts": 5, "moe_transformer_ff": 8, "moe_renormalize": False, "dense_layers": [0]},
    "unlike stacks": {"encoder": {"layers": 1, "hidden_size": 24, "heads": 3}, "decoder": {"layers": 3}},
}
LONGROPE = {
    **ROTARY,
    "rope_config": {
        "scaling_type": "longrope",
        "original_max_position_embeddings": 5,
        "short_factor": [1.2, 1.5],
        "long_factor": [2.0, 7.0],
        "attention_factor": 1.3,
    },
}
ARCHITECTURES = ("transformer", "transformer_lm")
