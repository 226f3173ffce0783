# From the repository's root:
#   docker build -f deploy/Dockerfile -t idemproxy:0.2.0 .

# This variant has the C compiler that SQLite, AWS-LC and mimalloc need.
FROM rust:1.95-bookworm AS build
WORKDIR /src
# All of it, since Cargo wants every target that Cargo.toml declares.
COPY . .
RUN cargo build --release --locked --bin idemproxy
# The binary, the libraries that it links, the CA roots, and the order of name lookups.
RUN install -D target/release/idemproxy /image/usr/local/bin/idemproxy \
 && cp --parents --dereference $(ldd target/release/idemproxy | grep -o '/[^ ]*') \
        /etc/ssl/certs/ca-certificates.crt /image \
 && echo 'hosts: files dns' > /image/etc/nsswitch.conf \
 && install -D -t /image/usr/share/doc/idemproxy -m 644 LICENSE-* \
 && install -d -m 1777 /image/tmp \
 && mkdir /empty

FROM scratch
COPY --from=build /image /
# The default embedded store lands here.
COPY --from=build --chown=65532:65532 /empty /data
WORKDIR /data
ENV PATH=/usr/local/bin
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8080 9901
# On a read-only root, mount a volume at /tmp with room for server.max_spool.
ENTRYPOINT ["idemproxy"]
