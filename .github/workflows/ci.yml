name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  # Advisories appear without a commit.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      # The workspace's rust-version. A newer clippy brings new lints.
      - &rust
        run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - run: cargo install --locked 'cargo-deny@^0.19'
      - run: cargo xtask lint
      - run: cargo deny --locked check advisories

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - *rust
      - run: sudo -E env "PATH=$PATH" cargo xtask test
      - if: failure()
        run: sudo chmod -R a+rX /var/tmp/kubetide-lab/failures
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: lab-failures
          path: /var/tmp/kubetide-lab/failures

  package:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - *rust
      - run: sudo apt-get update && sudo apt-get install -y musl-tools rpm
      - run: cargo xtask package
      - run: target/*-musl/release/kubetide version
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ runner.arch }}
          path: target/package
