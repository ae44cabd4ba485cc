# Targets: cpu and cuda. From the repository's root: docker build -f k8s/Dockerfile --target cpu -t tfbert:cpu .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm
ARG CUDA_IMAGE=nvidia/cuda:12.9.1-devel-ubuntu22.04

FROM ${CUDA_IMAGE} AS toolkit

FROM ${PYTHON_IMAGE} AS builder
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ make cmake libopenmpi-dev openmpi-bin \
    && python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /source
COPY . .

# The cache mounts keep pip's downloads and Horovod's wheel when a change of the source repeats these steps.
# tensorflow-cpu is the same package without the GPU's kernels. The requirements name tensorflow, whose metadata stays.
# Only Horovod's build reads the headers, and TensorFlow never loads the clang that it requires.
FROM builder AS build-cpu
RUN --mount=type=cache,target=/root/.cache \
    pip install --constraint constraints.txt '.[s3,gcs,azure,mlflow,int8]' \
    && cd /opt/venv/lib/python3*/site-packages \
    && rm -r tensorflow \
    && pip install --no-deps "$(grep '^tensorflow==' /source/constraints.txt | sed 's/==/-cpu==/')" \
    && strip --strip-unneeded tensorflow/libtensorflow_*.so.2 \
    && tfbert install-horovod --mpi \
    && rm -r tensorflow/include clang

# The toolkit is only for compiling. At run time, CUDA and NCCL come from the wheels of tensorflow[and-cuda].
FROM builder AS build-cuda
COPY --from=toolkit /usr/local/cuda-12.9 /usr/local/cuda
RUN --mount=type=cache,target=/root/.cache \
    pip install --constraint constraints.txt '.[s3,gcs,azure,mlflow,int8]' 'tensorflow[and-cuda]' \
    && CUDA_HOME=/usr/local/cuda tfbert install-horovod --mpi --nccl \
    && cd /opt/venv/lib/python3*/site-packages \
    && rm -r tensorflow/include clang

FROM ${PYTHON_IMAGE} AS runtime
# The package makes host keys, which everybody who can pull the image would share. sshd uses the job's own key.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openmpi-bin openssh-client openssh-server tini \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && useradd --uid 1000 --user-group --create-home --shell /bin/bash --password '*' tfbert \
    && install -d -o tfbert -g tfbert /data
COPY --chmod=644 k8s/image/ssh_config k8s/image/sshd_config /etc/ssh/
COPY --chmod=755 k8s/image/tfbert-launcher k8s/image/tfbert-worker /opt/tfbert/
ENV PATH=/opt/tfbert:/opt/venv/bin:/usr/local/bin:/usr/bin:/bin LANG=C.UTF-8
USER 1000:1000
WORKDIR /data
ENTRYPOINT ["tini", "--"]
CMD ["tfbert", "--help"]

FROM runtime AS cuda
COPY --from=build-cuda /opt/venv /opt/venv
# Some device plugins mount the driver at /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN horovodrun --check-build | grep -F '[X] NCCL'

FROM runtime AS cpu
COPY --from=build-cpu /opt/venv /opt/venv
RUN horovodrun --check-build | grep -F '[X] Gloo'
