# One target's wheel and image. release.yml calls it.
name: target

on:
  workflow_call:
    inputs:
      target: {type: string, required: true}
      dockerfile: {type: string, required: true}
      base-image: {type: string}
      torch-index: {type: string}
    secrets:
      REGISTRY_PASSWORD: {required: false}

permissions:
  contents: read

jobs:
  build:
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-24.04' }}
    env:
      TARGET: ${{ inputs.target }}
      DOCKERFILE: ${{ inputs.dockerfile }}
      BASE_IMAGE: ${{ inputs.base-image }}
      TORCH_INDEX: ${{ inputs.torch-index }}
    steps:
      - uses: actions/checkout@v4
      - run: .github/free-disk.sh
      - name: Build the wheel, and the image from it
        run: |
          build() {
            docker build -f "$DOCKERFILE" --build-arg TARGET="$TARGET" \
              --build-arg BASE_IMAGE="$BASE_IMAGE" \
              --build-arg PIP_EXTRA_INDEX_URL="$TORCH_INDEX" "$@" .
          }
          build --target wheel --output dist
          build --tag "vllm-longtail:$TARGET"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ inputs.target }}
          path: dist/*.whl
          if-no-files-found: error
      - name: Push the image
        if: vars.IMAGE_REPOSITORY != ''
        env:
          REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          printenv REGISTRY_PASSWORD |
            docker login "${REPOSITORY%%/*}" --username "$REGISTRY_USER" --password-stdin
          for tag in "$GITHUB_REF_NAME-$TARGET" "$TARGET"; do
            docker tag "vllm-longtail:$TARGET" "$REPOSITORY:$tag"
            docker push "$REPOSITORY:$tag"
          done
