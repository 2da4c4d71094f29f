# rdmashim as an image's entrypoint. This file has not been built; the tests run the same
# entrypoint under podman's default profile.
#
#   (cd build && cpack) && docker build -f examples/containers/Dockerfile -t perftest build
#   docker run --device=/dev/infiniband --ulimit memlock=-1 --network=host perftest
FROM debian:12-slim
COPY rdmashim_*.deb /tmp/
RUN apt-get update && \
    apt-get install -y --no-install-recommends perftest ibverbs-providers /tmp/rdmashim_*.deb && \
    rm -rf /var/lib/apt/lists /tmp/rdmashim_*.deb
# A base image's own entrypoint goes after the "--".
ENTRYPOINT ["rdmashim", "run", "--"]
CMD ["ib_write_bw"]
