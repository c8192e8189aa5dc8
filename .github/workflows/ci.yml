name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  sessions:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        env:
          WEEKLY: ${{ github.event_name == 'schedule' }}
        run: |
          names=$(jq -c '[keys_unsorted[] | "matrix(\(.))"]
            + ["lint", "tests", "thorough", "libraries", "hang", "accelerate_tests", "release"]
            + (if env.WEEKLY == "true" then ["backends", "xla", "canary", "stress", "upstream"] else [] end)' \
            accelerate_dl_patch/patching/matrix.json)
          echo "names=$names" >> "$GITHUB_OUTPUT"

  nox:
    needs: sessions
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.sessions.outputs.names) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: python run_nox.py -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
