# Build from the root of the checkout; scripts/publish-images.sh has the commands.
# Everything is cross-compiled on the builder's own platform, so nothing is emulated.

FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS toolchain
ARG TARGETOS TARGETARCH
RUN case "$TARGETOS/$TARGETARCH" in \
      linux/amd64) target=x86_64-unknown-linux-gnu compiler=crossbuild-essential-amd64 ;; \
      linux/arm64) target=aarch64-unknown-linux-gnu compiler=crossbuild-essential-arm64 ;; \
      windows/amd64) target=x86_64-pc-windows-gnu compiler=gcc-mingw-w64-x86-64-win32 ;; \
      *) echo "no image for $TARGETOS/$TARGETARCH" >&2; exit 1 ;; \
    esac \
    && echo "$target" > /rust-target \
    && rustup target add "$target" \
    && if [ "$TARGETOS/$TARGETARCH" != "linux/$(dpkg --print-architecture)" ]; then \
      apt-get update && apt-get install -y --no-install-recommends "$compiler"; \
    fi
ENV CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=x86_64-linux-gnu-gcc
WORKDIR /source
COPY . .

FROM toolchain AS build-joiner
# One platform at a time: compiling the EC2 SDK takes most of a builder's memory.
RUN --mount=type=cache,id=joiner-target,target=/build,sharing=locked \
    cargo install --locked --path crates/joiner/cli --target "$(cat /rust-target)" --target-dir /build --root /out

FROM toolchain AS build-agent
RUN --mount=type=cache,id=joiner-target,target=/build,sharing=locked \
    cargo install --locked --path crates/agent/cli --target "$(cat /rust-target)" --target-dir /build --root /out

# The C library and root certificates, with no shell.
FROM gcr.io/distroless/cc-debian12:nonroot AS linux
LABEL org.opencontainers.image.licenses=Apache-2.0
COPY LICENSE /usr/share/doc/joiner/
USER 65532:65532

FROM linux AS joiner
COPY --from=build-joiner /out/bin/joiner /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/joiner"]

# kOps starts Karpenter's image with no arguments.
FROM joiner AS placeholder
CMD ["placeholder"]

FROM linux AS agent
COPY --from=build-agent /out/bin/joiner-agent /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/joiner-agent"]

# A HostProcess container uses the node's own Windows, so one image serves every version.
FROM mcr.microsoft.com/oss/kubernetes/windows-host-process-containers-base-image:v1.0.0 AS agent-windows
LABEL org.opencontainers.image.licenses=Apache-2.0
COPY LICENSE /
COPY --from=build-agent /out/bin/joiner-agent.exe /
ENTRYPOINT ["joiner-agent.exe"]
