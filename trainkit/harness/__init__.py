"""Runs the tasks of lm-evaluation-harness on trainkit's models, by the rules of its `hf` back end."""
