# A kind node image with etcd-handoff, for Cluster API's Docker provider.
#   image/build --binary-only
#   docker build -f image/node.Dockerfile --build-arg BASE=kindest/node:v1.34.3 -t etcd-handoff/node:v1.34.3 target/dist
ARG BASE=kindest/node:v1.34.3
FROM ${BASE}
COPY etcd-handoff /usr/local/bin/etcd-handoff
