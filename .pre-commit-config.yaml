# The linters of scripts/test, from the .venv that scripts/install makes, so that both give one verdict.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(trainkit/|pyproject\.toml)
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports
        language: system
        files: ^(trainkit/|pyproject\.toml)
        pass_filenames: false
