name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  # For the full tier, and because advisories and packages appear without a commit.
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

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
    timeout-minutes: 60
    env:
      LOGS: core
    steps:
      - uses: actions/checkout@v4
      - *rust
      - run: sudo -E env "PATH=$PATH" cargo xtask test
      - &open-logs
        if: failure()
        run: sudo chmod -R a+rX /var/tmp/kubetide-lab/failures target/scenarios
      - &keep-logs
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs-${{ env.LOGS }}
          path: |
            /var/tmp/kubetide-lab/failures
            target/scenarios

  full:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        platform: [containerd-2, containerd-1.7]
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      LOGS: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v4
      - *rust
      - run: sudo -E env "PATH=$PATH" cargo xtask test --full --platform ${{ matrix.platform }}
      - *open-logs
      - *keep-logs

  # The official releases of what the lab has no package for.
  upstream:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        include:
          - {component: etcd, version: 3.6.5, scenarios: "demo:: recovery:: control_planes::"}
          - {component: cri-o, version: 1.34.3, scenarios: "demo:: reset::teardown::"}
          - {component: kubernetes, version: 1.35.0, scenarios: "demo:: recovery:: reset::"}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      LOGS: ${{ matrix.component }}
      KUBETIDE_LAB_COMPONENTS: /tmp/components
    steps:
      - uses: actions/checkout@v4
      - *rust
      - run: .ci/download-component ${{ matrix.component }} ${{ matrix.version }} "$KUBETIDE_LAB_COMPONENTS"
      - run: sudo -E env "PATH=$PATH" cargo xtask test ${{ matrix.scenarios }}
      - *open-logs
      - *keep-logs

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
