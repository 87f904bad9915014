# On a tag: test, then build each target's wheel and image. docs/docker.md lists the
# repository variables that this reads.
name: release

on:
  push:
    tags: ["v*-longtail*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-24.04' }}
    steps:
      - uses: actions/checkout@v4
      - run: .github/free-disk.sh
      - name: Check that the tag names the pinned release
        run: |
          wanted=$(python3 -c 'from tools.base.checkout import Checkout
          pin = Checkout().pin
          print(f"v{pin.version}-longtail{pin.revision}")')
          if [ "$GITHUB_REF_NAME" != "$wanted" ]; then
            echo "error: the tag is $GITHUB_REF_NAME, but upstream.toml gives $wanted" >&2
            exit 1
          fi
      - run: .ci/run
      - run: make check-sm70

  public:
    needs: test
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, sm70, cuda]
        include:
          - target: cpu
            # Its torch has no CUDA libraries, which saves gigabytes.
            torch-index: https://download.pytorch.org/whl/cpu
    uses: ./.github/workflows/target.yml
    with:
      target: ${{ matrix.target }}
      dockerfile: docker/Dockerfile
      torch-index: ${{ matrix.torch-index }}
    secrets: inherit

  rocm:
    needs: test
    if: vars.ROCM_BASE_IMAGE != ''
    strategy:
      fail-fast: false
      matrix:
        target: [gfx906, gfx908, gfx90a]
    uses: ./.github/workflows/target.yml
    with:
      target: ${{ matrix.target }}
      dockerfile: docker/Dockerfile.hip
      base-image: ${{ vars.ROCM_BASE_IMAGE }}
    secrets: inherit

  hygon:
    needs: test
    if: vars.HYGON_BASE_IMAGE != ''
    strategy:
      fail-fast: false
      matrix:
        target: [gfx926, gfx928, gfx936, gfx938]
    uses: ./.github/workflows/target.yml
    with:
      target: ${{ matrix.target }}
      dockerfile: docker/Dockerfile.hip
      base-image: ${{ vars.HYGON_BASE_IMAGE }}
    secrets: inherit

  draft:
    needs: [public, rocm, hygon]
    # A vendor's targets are skipped when no base image is named for them.
    if: ${{ !cancelled() && !failure() }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - run: make venv
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Draft a release with the wheels
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
        run: |
          address=$GITHUB_SERVER_URL/$GH_REPO/releases/download/$GITHUB_REF_NAME
          .venv/bin/python -m tools.release_notes "$address" dist/*.whl > dist/notes.md
          cd dist
          sha256sum -- *.whl > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --notes-file notes.md ./*.whl SHA256SUMS
