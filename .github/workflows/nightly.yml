name: Nightly GPU qualification

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      budget:
        description: Time for each shard
        default: 20m

permissions:
  contents: read
  actions: read

concurrency:
  group: nightly

env:
  BUDGET: ${{ inputs.budget || '20m' }}

jobs:
  previous:
    name: Find the previous night's report
    runs-on: ubuntu-latest
    outputs:
      run: ${{ steps.find.outputs.run }}
    steps:
      - id: find
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          url="repos/$GITHUB_REPOSITORY/actions/artifacts?name=accy-nightly&per_page=100"
          run=$(gh api "$url" --jq '
            [.artifacts[]
              | select(.expired | not)
              | .workflow_run
              | select(.head_branch == env.GITHUB_REF_NAME and .head_repository_id == .repository_id)
              | .id
              | select(tostring != env.GITHUB_RUN_ID)] | max // empty')
          echo "run=$run" >> "$GITHUB_OUTPUT"
          if [ -z "$run" ]; then echo "::warning::There is no earlier report to compare with"; fi

  qualify:
    needs: previous
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m venv .venv && .venv/bin/pip install --quiet --editable '.[test,tile]'
      - uses: actions/download-artifact@v4
        if: needs.previous.outputs.run
        with:
          name: accy-nightly
          path: previous
          run-id: ${{ needs.previous.outputs.run }}
          github-token: ${{ github.token }}
      # Findings are left for the merged report, which fails on any that known.toml does not accept.
      - name: Qualify
        env:
          NUMBER: ${{ matrix.shard }}
          SHARDS: ${{ strategy.job-total }}
        run: |
          options=()
          if [ -d previous ]; then options+=(--baseline previous); fi
          if [ -f known.toml ]; then options+=(--known known.toml); fi
          mkdir -p answers
          .venv/bin/accy qualify --budget "$BUDGET" --shard "$NUMBER/$SHARDS" \
            --seed "$GITHUB_RUN_NUMBER" --answers "answers/$NUMBER.json.xz" \
            --out shard "${options[@]}" || [ $? -eq 1 ]
      - name: Test the cuda device
        if: matrix.shard == 1
        run: .venv/bin/pytest --accy-on cuda -m "cuda and not slow and not extras"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: shard
          overwrite: true
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: answers-${{ matrix.shard }}
          path: answers
          overwrite: true

  report:
    needs: qualify
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install .
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      - name: Merge the shards, each already compared with the previous night
        run: accy report shards/* --out accy-report
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: accy-nightly
          path: accy-report
          overwrite: true
