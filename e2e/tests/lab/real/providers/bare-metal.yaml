# The habits of Metal3's examples: keepalived as a service, and a label by which the Node is found.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: prod}
spec:
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: KubeadmControlPlane, name: prod}
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: Metal3Cluster, name: prod}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: Metal3Cluster
metadata: {name: prod}
spec:
  controlPlaneEndpoint: {host: 10.77.0.200, port: 6443}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata: {name: prod}
spec:
  replicas: 3
  version: v1.34.3
  machineTemplate: {spec: {infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: Metal3MachineTemplate, name: prod}}}
  kubeadmConfigSpec:
    initConfiguration:
      nodeRegistration: {kubeletExtraArgs: [{name: node-labels, value: "metal3.io/uuid={{ ds.meta_data.uuid }}"}]}
    postKubeadmCommands: [systemctl enable --now keepalived]
    files:
    - path: /etc/keepalived/keepalived.conf
      content: |
        vrrp_instance api {
          interface eno1
          virtual_router_id 2
          virtual_ipaddress {
            10.77.0.200
          }
        }
