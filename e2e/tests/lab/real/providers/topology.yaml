apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: prod}
spec:
  topology:
    classRef: {name: shared}
    version: v1.34.1
    controlPlane: {replicas: 3}
    variables: [{name: flatcar, value: false}]
