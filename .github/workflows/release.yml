name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  linux:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # docs/install.md states the C library that a build on Debian 12 needs.
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: make dist-plugin
      - uses: actions/upload-artifact@v4
        with:
          name: plugin-${{ matrix.runner }}
          path: dist/*.tar.gz

  macos:
    strategy:
      matrix:
        runner: [macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: |
          brew install libvirt pkgconf
          rustup default 1.95
          cargo build --locked --release --package pulumi-resource-libvirt
          scripts/pack-plugin target/release/pulumi-resource-libvirt dist
      - uses: actions/upload-artifact@v4
        with:
          name: plugin-${{ matrix.runner }}
          path: dist/*.tar.gz

  publish:
    needs: [test, linux, macos]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - name: Check that the SDKs will look for this release
        run: |
          jq --exit-status --arg tag "$GITHUB_REF_NAME" --arg here "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            '"v" + .version == $tag and .repository == $here' schema.json ||
            { echo "::error::Set the version and the repository in Cargo.toml, and run make schema."; exit 1; }
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          check-latest: true
          cache-dependency-path: "**/go.sum"
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: make dist-sdks && scripts/write-checksums dist
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md dist/*
      # Go fetches a module from a tag named after its directory. That commit is on no branch.
      - name: Tag the Go module
        run: |
          rm -r sdk/go && mkdir sdk/go
          tar --extract --strip-components=1 --directory=sdk/go --file dist/*-go-*.tar.gz
          git add --force sdk/go
          git -c user.name=release -c user.email=release@invalid commit --message "Add the Go SDK"
          git push origin "HEAD:refs/tags/sdk/go/$GITHUB_REF_NAME"
