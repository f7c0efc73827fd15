"""From YAML files and overrides to a typed recipe, with every error at its line."""
