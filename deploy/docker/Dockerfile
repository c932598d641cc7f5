# From the repository's root: docker build -f deploy/docker/Dockerfile [--build-arg DEVICE=cuda] .

# The Python version is that of .python-version.
ARG BASE=python:3.14-slim-bookworm
ARG DEVICE=cpu

FROM ${BASE} AS cpu
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libgomp1 tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home coteach3d \
 && install -d -o coteach3d -g root -m 0770 /data

# PyTorch's wheels bring CUDA itself. Triton compiles its launchers with a C compiler, at run time.
# The default wheel of torch 2.16.0 is built for CUDA 13, which needs NVIDIA driver 580 or later.
FROM cpu AS cuda
# GKE mounts the driver in /usr/local/nvidia, and does not run ldconfig. Elsewhere, as on EKS,
# NVIDIA's container runtime mounts the libraries of the listed capabilities.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*

FROM cpu AS build
ARG DEVICE
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
# uv's name for one of PyTorch's own indexes (cpu, cu126). Empty: wherever the rest comes from.
ARG TORCH_BACKEND=default
ENV DEVICE=${DEVICE} \
    TORCH_BACKEND=${TORCH_BACKEND} \
    PIP_INDEX_URL=${PIP_INDEX_URL} \
    PIP_FIND_LINKS=${PIP_FIND_LINKS} \
    PIP_CERT=/etc/ssl/certs/ca-certificates.crt \
    SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
RUN python3 -m venv /opt/uv \
 && /opt/uv/bin/pip install --no-cache-dir 'uv==0.14.*' \
 && python3 -m venv --without-pip /opt/coteach3d
WORKDIR /source
COPY deploy/docker/install /usr/local/bin/install-into-image
COPY pyproject.toml constraints.txt ./
RUN install-into-image --requirements pyproject.toml

FROM build AS package
COPY . .
RUN install-into-image --no-deps --prefix /package . \
 && cp -a /package/. /opt/coteach3d \
 && NUMBA_CACHE_DIR=/package/kernels/numba /opt/coteach3d/bin/python deploy/docker/compile_kernels.py

FROM ${DEVICE}
# Apart, so that a change of our code leaves the large layer as it was.
COPY --from=build /opt/coteach3d /opt/coteach3d
COPY --from=package /package /opt/coteach3d
COPY --chmod=0755 deploy/docker/entrypoint deploy/docker/worker-is-alive /usr/local/bin/
# USER and HOME let it run under any user id.
ENV PATH=/opt/coteach3d/bin:/usr/local/bin:/usr/bin:/bin:/usr/local/nvidia/bin \
    USER=coteach3d \
    HOME=/tmp \
    PYTHONUNBUFFERED=1 \
    NUMBA_CACHE_DIR=/tmp/kernels/numba \
    TRITON_CACHE_DIR=/tmp/kernels/triton \
    COTEACH3D_DATA_DIR=/data \
    COTEACH3D_HOST=0.0.0.0
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["tini", "-s", "--", "entrypoint"]
CMD ["serve"]
