# The image of every Kubeflow task and training node. docs/gke.md builds and pushes it.
# CUDA 13 comes in the wheels of PyTorch, cuCIM and NVIDIA's decoders. The node supplies the driver, 580 or later.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
FROM ${BASE_IMAGE}

# Triton and torch.compile need the compiler and Python's headers at run time.
# Debian drops a package's old version with each security update, so a pinned one would soon stop the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/cdnet \
    && useradd --create-home --uid 1000 cdnet

# GKE mounts the driver at /usr/local/nvidia. nvJPEG needs the `video` capability to use a GPU's hardware decoder.
ENV PATH=/opt/cdnet/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    PYTHONUNBUFFERED=1

# The dependencies have a layer of their own, so a change to cdnet pushes and pulls only a few megabytes.
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
RUN pip install --no-cache-dir --constraint constraints.txt '.[cuda13,czi,transformers]'

COPY components components
COPY pipelines pipelines
COPY cdnet cdnet
RUN pip install --no-cache-dir --no-deps --force-reinstall . && pip check

USER 1000
WORKDIR /home/cdnet
CMD ["cdnet", "--help"]
