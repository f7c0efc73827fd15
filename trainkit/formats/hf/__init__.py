"""Hugging Face folders, plain and quantized."""
