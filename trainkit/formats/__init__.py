"""Reads and writes model folders: trainkit's, Hugging Face's, PEFT's and eole's."""
