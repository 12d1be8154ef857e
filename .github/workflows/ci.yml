name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      # The lab is made for Debian 12. It makes namespaces, mounts, and loop and tap devices.
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          # Cargo installs from this clone, and cannot read a shallow one.
          fetch-depth: 0
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          check-latest: true
          cache-dependency-path: "**/go.sum"
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: actions/cache@v4
        with:
          path: build/cargo-deny
          key: cargo-deny-${{ hashFiles('Makefile') }}
          restore-keys: cargo-deny-
      # Git and Cargo refuse a clone that belongs to another user.
      - run: chown -R root:root .
      - run: rustup component add clippy rustfmt
      - run: .ci/run
