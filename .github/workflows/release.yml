# Publishes a release when a tag like v1.2.3 is pushed. docs/contributors/releasing.md has the steps.
name: release

on:
  push:
    tags: ["v[0-9]*"]

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  # This job runs the dependencies' build scripts, so it can write nothing.
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version: stable
          cache: false
      - name: Install the tools
        run: |
          rustup toolchain install 1.95.0 --profile minimal
          rustup default 1.95.0
          sudo apt-get update
          sudo apt-get install --yes debian-archive-keyring python3-venv umoci
      - name: Check that the tag and the changelog name this version
        run: |
          version=$(cargo metadata --no-deps --format-version=1 |
            jq --raw-output '.packages[] | select(.name == "hostler") | .version')
          if [[ $GITHUB_REF_NAME != "v$version" ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but Cargo.toml has version $version."
            exit 1
          fi
          if ! grep --quiet --line-regexp --fixed-strings "## $version" CHANGELOG.md; then
            echo "::error::CHANGELOG.md has no heading for $version."
            exit 1
          fi
      - run: cargo xtask dist
      - name: Run the demo from the tarball
        run: |
          name=hostler-${GITHUB_REF_NAME#v}-x86_64-linux
          tar --extract --file "target/dist/$name.tar.gz" --directory "$RUNNER_TEMP"
          "$RUNNER_TEMP/$name/usr/local/bin/hostler" demo
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  # This job has no checkout, and runs none of the project's code.
  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: sha256sum --check --strict SHA256SUMS
      # A registry takes only names in lower case, and no + in a tag.
      - name: Push the image
        run: |
          version=${GITHUB_REF_NAME#v}
          skopeo login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          skopeo copy --all "oci-archive:hostler-$version-image.tar" \
            "docker://ghcr.io/${GITHUB_REPOSITORY,,}:${version//+/_}"
      - name: Push the chart
        run: |
          helm registry login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          helm push "hostler-${GITHUB_REF_NAME#v}.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
      # This comes last, so that a release is never announced without its image.
      - name: Create the release
        run: |
          flags=(--verify-tag --title "Hostler ${GITHUB_REF_NAME#v}")
          [[ $GITHUB_REF_NAME != *-* ]] || flags+=(--prerelease)
          changelog=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" \
            --notes "[The changelog]($changelog) lists what is new, and the steps for an upgrade." ./*
