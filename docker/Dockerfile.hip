# The ROCm and Hygon images, on a vendor's image that has the toolkit, torch and Triton.
# From the checkout's root (see docs/docker.md):
#   docker build -f docker/Dockerfile.hip --build-arg TARGET=gfx906 -t vllm-longtail:gfx906 \
#       --build-arg BASE_IMAGE=aiinfos/vllm-gfx906-mobydick:v0.23.1rc0.x-rocm7.2.1-pytorch2.11.0 .
ARG BASE_IMAGE

FROM ${BASE_IMAGE} AS base
USER root
ARG APT_MIRROR
COPY docker/*.sh docker/protect.py docker/constraints.txt /opt/longtail/
# The vendor's torch may be in the system's Python.
ENV PIP_BREAK_SYSTEM_PACKAGES=1
# Triton uses the compiler and Python's headers as the engine starts.
RUN /opt/longtail/with-toolkit.sh /opt/longtail/prepare-python.sh \
    && /opt/longtail/apt-install.sh ca-certificates curl g++ libgl1 python3-dev

FROM base AS build
RUN /opt/longtail/apt-install.sh ccache git
ARG TARGET PIP_INDEX_URL PIP_TRUSTED_HOST MAX_JOBS
COPY . /opt/checkout
RUN --mount=type=cache,target=/root/.cache /opt/longtail/with-toolkit.sh \
    /opt/checkout/docker/build-wheel.sh "$TARGET"

# For `--target wheel --output dist`.
FROM scratch AS wheel
COPY --from=build /opt/checkout/dist/ /

FROM base AS image
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST
ENV PIP_CONSTRAINT=/etc/longtail-constraints.txt UV_CONSTRAINT=/etc/longtail-constraints.txt
RUN --mount=type=bind,from=wheel,target=/tmp/wheel /opt/longtail/with-toolkit.sh \
    /opt/longtail/install.sh "$PIP_CONSTRAINT" "$(echo /tmp/wheel/*.whl)[audio]" \
    accelerate 'modelscope<1.38'
# What would have replaced the vendor's Triton or NumPy.
COPY --from=build /opt/checkout/build/held-back.txt /opt/longtail/
RUN /opt/longtail/with-toolkit.sh python3 -m pip install --no-cache-dir --no-deps \
    -r /opt/longtail/held-back.txt
WORKDIR /vllm-workspace
COPY --from=build /opt/checkout/build/upstream/examples examples
EXPOSE 8000
ENTRYPOINT ["/opt/longtail/with-toolkit.sh", "vllm", "serve"]
