# The habits of the clouds' providers: v1beta1, a balancer and a network of their own, and opinions on flags.
apiVersion: cluster.x-k8s.io/v1beta1
kind: Cluster
metadata: {name: prod}
spec:
  clusterNetwork: {pods: {cidrBlocks: [192.168.0.0/16]}}
  controlPlaneRef: {apiVersion: controlplane.cluster.x-k8s.io/v1beta1, kind: KubeadmControlPlane, name: prod}
  infrastructureRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: AWSCluster, name: prod}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: AWSCluster
metadata: {name: prod}
spec: {region: somewhere}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta1
kind: KubeadmControlPlane
metadata: {name: prod}
spec:
  replicas: 3
  version: v1.34.3
  machineTemplate: {infrastructureRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: AWSMachineTemplate, name: prod}}
  kubeadmConfigSpec:
    clusterConfiguration:
      networking: {podSubnet: 172.16.0.0/16}
      apiServer:
        timeoutForControlPlane: 20m
        extraArgs: {service-account-issuer: "https://issuer.example", kubelet-preferred-address-types: Hostname}
      controllerManager: {extraArgs: {cloud-provider: external}}
      etcd: {local: {dataDir: /var/lib/disk/etcd}}
    initConfiguration:
      nodeRegistration: {name: "@@HOST@@", kubeletExtraArgs: {cloud-provider: external, cluster-dns: 10.0.0.10}}
    preKubeadmCommands: ["echo '127.0.0.1 apiserver.prod.example' >>/etc/hosts"]
