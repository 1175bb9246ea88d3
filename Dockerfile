FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask binaries /out

FROM debian:bookworm-slim
# For S3.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/ /usr/local/bin/
# Numeric, so that the kubelet can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["shoal"]
