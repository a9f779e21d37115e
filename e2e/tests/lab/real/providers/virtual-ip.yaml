# The habits of vSphere's provider: kube-vip in `files`, passwords, and add-ons that select the Cluster.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: prod}
spec:
  clusterNetwork: {pods: {cidrBlocks: [192.168.0.0/16]}}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: KubeadmControlPlane, name: prod}
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: VSphereCluster, name: prod}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: VSphereCluster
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
  machineTemplate: {spec: {infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: VSphereMachineTemplate, name: prod}}}
  kubeadmConfigSpec:
    clusterConfiguration:
      controllerManager: {extraArgs: [{name: cloud-provider, value: external}]}
    initConfiguration:
      nodeRegistration: {name: "{{ local_hostname }}", kubeletExtraArgs: [{name: cloud-provider, value: external}]}
    preKubeadmCommands: ['echo "127.0.0.1 {{ local_hostname }} localhost" >>/etc/hosts']
    files:
    - path: /etc/kubernetes/manifests/kube-vip.yaml
      content: |
        kind: Pod
        metadata: {name: kube-vip}
        spec: {containers: [{name: kube-vip, env: [{name: address, value: 10.77.0.200}]}]}
---
apiVersion: v1
kind: Secret
metadata: {name: cloud-login}
stringData: {password: hunter2}
---
apiVersion: addons.cluster.x-k8s.io/v1beta2
kind: ClusterResourceSet
metadata: {name: storage}
spec:
  clusterSelector: {matchLabels: {cluster.x-k8s.io/cluster-name: prod}}
  resources: [{kind: ConfigMap, name: csi-driver}]
---
apiVersion: addons.cluster.x-k8s.io/v1beta2
kind: ClusterResourceSet
metadata: {name: for-others}
spec:
  clusterSelector: {matchLabels: {cni: calico}}
  resources: [{kind: ConfigMap, name: calico}]
