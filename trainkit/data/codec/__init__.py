"""All that stands between text and token ids. A model folder carries it along with the weights."""
