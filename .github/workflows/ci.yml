# Prepares a runner for .ci/run, which holds every check, so that the same can be run anywhere.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

env:
  AWS_EC2_METADATA_DISABLED: "true"

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      # torch with its CUDA libraries, the tools and the builds take about 9 GB, and the tests more.
      - name: Free disk space
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
          df -h .
      # GCC's sanitizers crash at start with more bits than these.
      - name: Limit address randomization
        run: sudo sysctl -w vm.mmap_rnd_bits=28
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476 # v3.0.0
        with:
          init-shell: none
      - run: .ci/run
