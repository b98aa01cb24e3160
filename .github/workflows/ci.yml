name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: ${{ matrix.minutes }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: newest dependencies
            command: .ci/run
            minutes: 30
          - name: every case of the large matrices
            command: make test-all
            minutes: 60
          - name: oldest dependencies
            command: make test-oldest
            minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: ${{ matrix.command }}
