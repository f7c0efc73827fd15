"""The recipe's schema, and the loader that turns YAML files into it."""
