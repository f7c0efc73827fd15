"""LoRA, DoRA and quantized layers over a frozen base."""
