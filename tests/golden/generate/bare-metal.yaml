# warning: the rest of the control planes' labels changes from none to metal3.io/uuid={{ ds.meta_data.uuid }}: the template adds them
# warning: the endpoint changes from 10.77.0.2:6443 to 10.77.0.200:6443: existing workers, kube-proxy and kubeconfigs keep using the present one, so it must lead to the new machines too
# warning: kubelet --manifest-url-header is not carried over, and changes from a value that is not shown to none: it may hold a credential, and the template is meant for Git; add it yourself if it holds none
# warning: kubelet --node-labels changes from a=b to metal3.io/uuid={{ ds.meta_data.uuid }}
# warning: joinConfiguration.nodeRegistration.kubeletExtraArgs differs from the initConfiguration's, so machines that join later differ from this plan
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: prod
  annotations:
    etcd-handoff/legacy-endpoint: "10.77.0.2:6443"
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: KubeadmControlPlane
    name: prod
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: Metal3Cluster
    name: prod
  clusterNetwork:
    pods:
      cidrBlocks:
      - "10.244.0.0/16"
    services:
      cidrBlocks:
      - "10.96.0.0/12"
    serviceDomain: cluster.local
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: Metal3Cluster
metadata:
  name: prod
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  controlPlaneEndpoint:
    host: 10.77.0.200
    port: 6443
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: prod
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  replicas: 3
  version: v1.34.3
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: Metal3MachineTemplate
        name: prod
  kubeadmConfigSpec:
    initConfiguration:
      nodeRegistration:
        kubeletExtraArgs:
        - name: node-labels
          value: "metal3.io/uuid={{ ds.meta_data.uuid }}"
    postKubeadmCommands:
    - systemctl enable --now keepalived
    - etcd-handoff postkubeadm --hold || exit 1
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
    preKubeadmCommands:
    - "etcd-handoff prekubeadm --members 3 'https://10.77.0.3:2379' || exit 1"
