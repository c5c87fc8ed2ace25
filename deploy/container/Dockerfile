# Two images, built from the top of the tree. docs/containers.md shows their use.
#   docker build -f deploy/container/Dockerfile --target daemon -t gpuops-daemon .
#   docker build -f deploy/container/Dockerfile --target client -t gpuops-client .

# A distribution keeps only the latest version of a package, so none is pinned.
# hadolint global ignore=DL3008

# A "devel" image, since the daemon compiles kernels while it runs.
ARG DAEMON_BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG CLIENT_BASE=python:3.13-slim-bookworm

FROM ${CLIENT_BASE} AS wheel
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        build-essential libprotobuf-c-dev pkgconf protobuf-c-compiler uthash-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source \
    pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source/client/python

# Python with gpuops, and no CUDA: a base for your own program.
FROM ${CLIENT_BASE} AS client
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl
USER 65534:65534

FROM ${DAEMON_BASE} AS daemon
# OFF makes an image with the CPU backend alone, on any Debian or Ubuntu.
ARG GPUOPS_CUDA=ON
RUN --mount=target=/source \
    apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && /source/deploy/dependencies build \
    && cmake -S /source -B /build -G Ninja -DGPUOPS_CUDA="${GPUOPS_CUDA}" \
    && cmake --build /build \
    && cmake --install /build \
    && ldconfig \
    && rm -rf /build /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home gpuops \
    && install -d -o gpuops -g gpuops -m 700 /var/lib/gpuops /var/cache/gpuops \
    && install -d -o gpuops -g gpuops /run/gpuops
ENV STATE_DIRECTORY=/var/lib/gpuops \
    CACHE_DIRECTORY=/var/cache/gpuops \
    CUDA_CACHE_PATH=/var/cache/gpuops/driver \
    GPUOPS_SOCKET=/run/gpuops/gpuops.sock
USER 10001:10001
VOLUME /var/lib/gpuops
HEALTHCHECK --start-period=10m CMD ["gpuopsctl", "status"]
# tini reaps what a compiler leaves when it is killed at its time limit.
ENTRYPOINT ["tini", "--", "gpuopsd"]
# Not "auto", so that a broken driver never turns silently into slow results.
CMD ["--backend", "cuda"]
