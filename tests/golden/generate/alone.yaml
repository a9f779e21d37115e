# warning: kubelet --manifest-url-header is not carried over, and changes from a value that is not shown to none: it may hold a credential, and the template is meant for Git; add it yourself if it holds none
# warning: kubelet --node-labels is not carried over, and changes from a=b to none: it describes this node
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: prod
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: KubeadmControlPlane
    name: prod-control-plane
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: LabCluster
    name: prod
  clusterNetwork:
    pods:
      cidrBlocks:
      - "10.244.0.0/16"
    services:
      cidrBlocks:
      - "10.96.0.0/12"
    serviceDomain: cluster.local
  controlPlaneEndpoint:
    host: "10.77.0.2"
    port: 6443
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: prod-control-plane
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  replicas: 3
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: LabMachineTemplate
        name: prod-control-plane
  kubeadmConfigSpec:
    clusterConfiguration:
      imageRepository: registry.k8s.io
      encryptionAlgorithm: ECDSA-P256
      etcd:
        local:
          imageTag: "3.5.30-0"
          extraArgs:
          - name: quota-backend-bytes
            value: "4294967296"
      apiServer:
        extraArgs:
        - name: audit-log-path
          value: "-"
        - name: audit-policy-file
          value: /etc/kubernetes/settings/audit.yaml
        - name: encryption-provider-config
          value: /etc/kubernetes/settings/encryption.yaml
        - name: service-account-issuer
          value: https://issuer.example
        extraVolumes:
        - name: settings
          hostPath: /etc/kubernetes/settings
          mountPath: /etc/kubernetes/settings
          readOnly: true
        certSANs:
        - "10.77.0.2"
        - api.example
      controllerManager:
        extraArgs:
        - name: allocate-node-cidrs
          value: "true"
        - name: cluster-name
          value: lab
    files:
    - path: /etc/kubernetes/settings/audit.yaml
      owner: root:root
      permissions: "0600"
      content: |
        apiVersion: audit.k8s.io/v1
        kind: Policy
        rules:
        - level: None
    - path: /etc/kubernetes/settings/encryption.yaml
      owner: root:root
      permissions: "0600"
      encoding: base64
      contentFrom:
        secret:
          name: prod-files
          key: etc_.kubernetes_.settings_.encryption.yaml
    preKubeadmCommands:
    - "etcd-handoff prekubeadm --members 3 'https://10.77.0.3:2379' || exit 1"
    postKubeadmCommands:
    - etcd-handoff postkubeadm --hold || exit 1
  version: v1.34.3
