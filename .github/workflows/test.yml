name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # On Linux, pip would take torch's CUDA build, of several GB. scripts/install keeps the one that it finds.
      - name: Install torch for the CPU
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend cpu --constraints constraints.txt torch
      - run: scripts/test
