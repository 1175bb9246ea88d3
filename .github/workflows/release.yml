# Builds and publishes a version. docs/contributing.md says what it needs and where things go.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.check.outputs.version }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: check
        name: Check that the tag, the crates and the chart agree
        run: |
          : "${REGISTRY:?set the variable REGISTRY of the repository}"
          version=${GITHUB_REF_NAME#v}
          has() { grep -qxF "$2" "$1" || { echo "::error file=$1::It lacks the line $2"; exit 1; }; }
          has Cargo.toml "version = \"$version\""
          has charts/shoal/Chart.yaml "version: $version"
          has charts/shoal/Chart.yaml "appVersion: \"$version\""
          echo "version=$version" >>"$GITHUB_OUTPUT"

  advisories:
    uses: ./.github/workflows/advisories.yml

  wheel:
    needs: version
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: PyO3/maturin-action@v1
        with:
          target: x86_64
          manylinux: 2_28
          rust-toolchain: "1.95"
          args: --release --out dist
      - name: Run a job from the wheel
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install dist/*.whl
          "$RUNNER_TEMP/venv/bin/shoal" run examples/digits.yaml
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist
          if-no-files-found: error

  # It pushes nothing until everything has been built.
  publish:
    needs: [version, advisories, wheel]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      VERSION: ${{ needs.version.outputs.version }}
      IMAGE: ${{ vars.REGISTRY }}/shoal:${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the image, and run a job in it
        run: |
          docker build --tag "$IMAGE" .
          docker run --rm --interactive --workdir /tmp "$IMAGE" run - <examples/digits.yaml
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - name: Pack the image's programs
        run: |
          docker cp "$(docker create "$IMAGE"):/usr/local/bin" "$RUNNER_TEMP/bin"
          cp LICENSE "$RUNNER_TEMP/bin"
          tar -czf "dist/shoal-$VERSION-x86_64-linux.tar.gz" -C "$RUNNER_TEMP/bin" \
            shoal shoal-agent shoal-operator LICENSE
      - name: Package the chart, with this image as its default
        run: |
          sed -i "0,/^  registry: \"\"/s||  registry: \"$REGISTRY\"|" charts/shoal/values.yaml
          helm package charts/shoal --destination dist
          helm template shoal "dist/shoal-$VERSION.tgz" | grep -F "$IMAGE"
      - name: Push the image and the chart
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          docker push "$IMAGE"
          helm push "dist/shoal-$VERSION.tgz" "oci://$REGISTRY/charts"
      - name: Make the GitHub release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum -- shoal-* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
