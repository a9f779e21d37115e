apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: prod, namespace: fleet}
spec:
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: KubeadmControlPlane, name: main}
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: Metal3Cluster, name: prod}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata: {name: main, namespace: fleet}
spec:
  replicas: 3
  machineNaming: {template: "{{ .cluster.name }}-eu-{{ .random }}"}
  machineTemplate:
    spec:
      infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: Metal3MachineTemplate, name: large}
  kubeadmConfigSpec:
    preKubeadmCommands: ["etcd-handoff prekubeadm --members 3 10.0.0.1 || exit 1"]
