"""Data parallelism: DDP, and ZeRO on FSDP2."""
