# Build from the repository's root, for linux/amd64 or linux/arm64:
#   docker build -f deploy/Dockerfile -t dasgd-node:cpu .
#   docker build -f deploy/Dockerfile -t dasgd-node:cuda --target cuda .
# Add --build-arg EXTRAS=huggingface for Hugging Face and timm models.
ARG BASE=python:3.12-slim

FROM ${BASE} AS base
ENV PATH=/opt/dasgd/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all: PYTHONUNBUFFERED=1
RUN python -m venv --upgrade-deps /opt/dasgd/venv \
    && useradd --uid 1000 --user-group --create-home dasgd
WORKDIR /home/dasgd
CMD ["dasgd", "--help"]

FROM base AS wheel
COPY pyproject.toml README.md LICENSE /source/
COPY dasgd_node /source/dasgd_node
RUN pip wheel --no-deps --wheel-dir /wheels /source

# PyPI's torch brings the CUDA libraries with it, and needs only the host's driver.
# Triton, which torch uses for some operations, compiles a C module when it is first called.
FROM base AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install torch torchvision
ARG EXTRAS
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install "$(echo /wheels/*.whl)${EXTRAS:+[$EXTRAS]}"
USER 1000:1000

# Last, and so the default.
FROM base AS cpu
RUN pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
ARG EXTRAS
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install "$(echo /wheels/*.whl)${EXTRAS:+[$EXTRAS]}"
USER 1000:1000
