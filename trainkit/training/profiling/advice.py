"""Names the option that would cut a phase, from what the recipe has not tried and the device can do."""

from collections.abc import Iterator

import torch

from trainkit.config.training import TrainingConfig
from trainkit.model.placement import has_bf16_units, has_tf32_units

_FEWER_UPDATES = "a larger training.micro_batches_per_step, which changes the recipe, makes fewer updates"
_FIXED = {
    "copying": "a larger training.batch_size makes fewer copies",
    "embedding": "training.dropout=0 spares its masks; it is rarely much unless the model is tiny",
    "clipping": _FEWER_UPDATES,
    "optimizer": _FEWER_UPDATES,
    "validation": "raise training.valid_steps, or drop valid_metrics, which decode the whole set",
    "saving": "raise training.save_checkpoint_steps; each new best validation is saved too",
    "other": "raise report_every, or set training.log_attention_entropy=false",
}


def advice_for(phase: str, config: TrainingConfig, device: torch.device) -> str:
    if phase in _FIXED:
        return _FIXED[phase]
    if phase == "data":
        return f"training.num_workers={config.num_workers + 1} prepares batches while the model computes"
    return next(
        _for_communication(config) if phase == "communication" else _for_passes(phase, config, device)
    )


def _for_communication(config: TrainingConfig) -> Iterator[str]:
    if config.pipeline_parallel_size > 1:
        yield "a larger training.micro_batches_per_step leaves the pipeline's stages idle less"
    if config.grid(config.world_size).is_split or config.parallel_mode == "tensor_parallel":
        yield "a smaller training.tensor_parallel_size or sequence_parallel_size, if the model still fits"
    if not config.overlap_comm_compute:
        yield "training.overlap_comm_compute=true sends gradients during the backward pass"
    if config.zero_stage > 1:
        yield f"training.zero_stage={config.zero_stage - 1} sends less, if the model still fits"
    if config.gradient_compression == "none":
        yield "training.gradient_compression=bf16, which is lossy, halves what is sent"
    yield _FEWER_UPDATES


def _for_passes(phase: str, config: TrainingConfig, device: torch.device) -> Iterator[str]:
    if phase == "backward" and config.use_ckpting:
        yield "training.use_ckpting=[] spares the recomputation, if the activations fit"
    if config.compute_dtype == "fp32" and has_bf16_units(device):
        yield "training.compute_dtype=bf16 uses this device's faster matrix units"
    if config.compute_dtype != "fp32" and device.type == "cpu" and not has_bf16_units(device):
        yield "training.compute_dtype=fp32, as this processor has no 16-bit matrix units"
    if config.compute_dtype == "fp32" and has_tf32_units(device) and not config.allow_tf32:
        yield "training.allow_tf32=true uses this device's faster matrix units"
    if phase == "loss":
        yield "a smaller src_vocab_size or tgt_vocab_size shrinks the output layer"
    if device.type == "cuda" and any(config.attention_dropout):
        yield "training.attention_dropout=0 lets attention use its fused kernel"
    if not config.torch_compile:
        caveat = ", though ReLU and layer norm gain nothing on a CPU" if device.type == "cpu" else ""
        yield f"training.torch_compile=true fuses what lies between the matrix products{caveat}"
    yield "it is mostly matrix products, which only more ranks (training.world_size) or a smaller model cut"
