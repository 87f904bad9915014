# The cpu, sm70 and cuda images. From the checkout's root (see docs/docker.md):
#   docker build -f docker/Dockerfile --build-arg TARGET=cuda -t vllm-longtail:cuda .
ARG TARGET=cpu
ARG BUILD_IMAGE
ARG BASE_IMAGE

# Empty, unless `--build-context find-links=FOLDER` names a folder of wheels.
FROM scratch AS find-links

FROM ${BUILD_IMAGE:-debian:12} AS build
ARG APT_MIRROR
COPY docker/*.sh /opt/longtail/
RUN /opt/longtail/apt-install.sh ca-certificates ccache g++ git python3-dev \
        python3-venv \
    && /opt/longtail/prepare-python.sh /opt/build-tools
ENV PATH=/opt/build-tools/bin:$PATH
ARG TARGET PIP_INDEX_URL PIP_TRUSTED_HOST CONDA_CHANNEL_ALIAS MAX_JOBS
COPY . /opt/checkout
RUN --mount=type=cache,target=/root/.cache \
    --mount=type=bind,from=find-links,target=/tmp/links \
    PIP_FIND_LINKS=/tmp/links /opt/checkout/docker/build-wheel.sh "$TARGET"

# For `--target wheel --output dist`.
FROM scratch AS wheel
COPY --from=build /opt/checkout/dist/ /

FROM ubuntu:24.04 AS base-cpu
# torch brings CUDA 12. NVIDIA's own image would refuse drivers that can run it, such as 525.
FROM ubuntu:24.04 AS base-sm70
# With nvcc, which FlashInfer compiles its kernels with.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS base-cuda

FROM ${BASE_IMAGE:-base-${TARGET}} AS image
ARG APT_MIRROR
COPY docker/*.sh docker/protect.py docker/constraints.txt /opt/longtail/
# Triton and torch.compile use the compiler and Python's headers as the engine starts.
RUN /opt/longtail/apt-install.sh ca-certificates curl ffmpeg g++ libgl1 libibverbs1 \
        numactl python3-dev python3-venv \
    && /opt/longtail/prepare-python.sh /opt/venv
ENV PATH=/opt/venv/bin:$PATH:/usr/local/nvidia/bin
# What NVIDIA's container runtime reads, and where Kubernetes mounts the driver.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
ARG TARGET PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST
RUN --mount=type=bind,source=vllm/longtail/hardware,target=/tmp/hardware \
    --mount=type=bind,from=find-links,target=/tmp/links PIP_FIND_LINKS=/tmp/links \
    /opt/longtail/torch-index.sh "$TARGET" /tmp/hardware >/opt/longtail/torch-index.txt
ENV PIP_CONSTRAINT=/etc/longtail-constraints.txt UV_CONSTRAINT=/etc/longtail-constraints.txt
# Beside the wheel, the optional packages that users of upstream's image rely on.
RUN --mount=type=bind,from=wheel,target=/tmp/wheel \
    --mount=type=bind,from=find-links,target=/tmp/links PIP_FIND_LINKS=/tmp/links \
    /opt/longtail/install.sh "$PIP_CONSTRAINT" -r /opt/longtail/torch-index.txt \
    "$(echo /tmp/wheel/*.whl)[audio]" accelerate 'modelscope<1.38' timm
WORKDIR /vllm-workspace
COPY --from=build /opt/checkout/build/upstream/examples examples
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
