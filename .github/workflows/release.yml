# On a tag: test, then build each target's wheel and image. docs/dev/releases.md lists
# the repository variables that this reads.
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

  plan:
    runs-on: ubuntu-24.04
    outputs:
      targets: ${{ steps.matrix.outputs.targets }}
    steps:
      - uses: actions/checkout@v4
      - run: make venv
      - id: matrix
        name: List the targets of the table of hardware
        env:
          ROCM_IMAGE: ${{ vars.ROCM_BASE_IMAGE }}
          DTK_IMAGE: ${{ vars.HYGON_BASE_IMAGE }}
        run: |
          targets=$(.venv/bin/python -m tools.release matrix --rocm="$ROCM_IMAGE" --dtk="$DTK_IMAGE")
          echo "targets=$targets" >> "$GITHUB_OUTPUT"

  build:
    needs: [test, plan]
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.targets) }}
    name: ${{ matrix.target }}
    uses: ./.github/workflows/target.yml
    with:
      target: ${{ matrix.target }}
      dockerfile: ${{ matrix.dockerfile }}
      base-image: ${{ matrix.base-image }}
      torch-index: ${{ matrix.torch-index }}
    secrets: inherit

  draft:
    needs: build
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
          url=$GITHUB_SERVER_URL/$GH_REPO/releases/download/$GITHUB_REF_NAME
          .venv/bin/python -m tools.release notes "$url" dist/*.whl > dist/notes.md
          cd dist
          sha256sum -- *.whl > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --notes-file notes.md ./*.whl SHA256SUMS
