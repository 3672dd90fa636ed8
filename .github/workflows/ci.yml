name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # A test installs the package from this clone's git URL.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # The newest that Triton-Ascend 3.2.0 has wheels for.
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"
