# The binary alone, for running open-gate or storage migrate as a Kubernetes Job.
#   image/build --binary-only
#   docker build -f image/job.Dockerfile -t etcd-handoff/job target/dist
FROM scratch
COPY etcd-handoff /etcd-handoff
USER 65532:65532
ENTRYPOINT ["/etcd-handoff"]
