name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: make lint
      - run: make test-all

  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install .
      - name: Judge the suites with no GPU
        run: accy check --out reports-out/check
      - name: Rehearse the nightly job on the stand-in driver
        run: accy emulate -m oracle qualify --budget 4m --out reports-out/rehearsal
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: accy-reports
          path: reports-out
