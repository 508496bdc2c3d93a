# One image is the daemon, a build and a replica. From the repository's root:
#   docker build --file deploy/Dockerfile --tag NAME:TAG .
# docs/kubernetes.md has the arguments for GPUs and for the vendors' images.
ARG BUILDER=debian:bookworm-slim
ARG BASE=debian:bookworm-slim

FROM rust:1.95-slim-bookworm AS rust

FROM ${BUILDER} AS build
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential ca-certificates cmake libclang-dev
# The oldest processor among the nodes: x86-64-v3 has AVX2, and icelake-server has AVX-512 with VNNI.
ARG TARGET_CPU=x86-64-v3
ARG FEATURES=
WORKDIR /source
COPY . .
RUN RUSTFLAGS="-C target-cpu=${TARGET_CPU}" ENGINERY_FEATURES="${FEATURES}" \
    bash -ec 'source scripts/env.sh; build; install -s "$ENGINERY" /enginery'

FROM ${BASE}
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates git libgomp1 openssh-client \
    && rm -r /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --create-home enginery
COPY --from=build /enginery /usr/local/bin/enginery
USER 65532
ENTRYPOINT ["enginery"]
