"""Downloads models and data sets from the Hugging Face Hub."""
