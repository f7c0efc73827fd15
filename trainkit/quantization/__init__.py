"""Post-training quantization: round-to-nearest, GPTQ, AWQ and bitsandbytes."""
