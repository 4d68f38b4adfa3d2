# docker build -f docker/Dockerfile -t mae .
# Any base with apt and Python 3.11 or later will do. DeepSpeed builds its kernels on first use, so it needs nvcc.
ARG BASE_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE_IMAGE}

# g++ and the Python headers are for torch.compile.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --create-home --uid 10001 mae \
    && install -d -o mae /work
ENV PATH=/opt/venv/bin:$PATH

# The dependencies alone, so that a change to the code does not install them again.
ARG EXTRAS=all
WORKDIR /opt/mae
COPY pyproject.toml ./
# hadolint ignore=DL3013
RUN mkdir mae configs && touch README.md mae/__init__.py \
    && pip install --no-cache-dir ".[${EXTRAS}]"

COPY README.md LICENSE train.py ./
COPY configs configs
COPY launch launch
COPY mae mae
RUN pip install --no-cache-dir --no-deps --force-reinstall . && rm -r mae configs

USER 10001
WORKDIR /work
CMD ["mae", "pretrain", "demo"]
