# warning: Cluster spec.clusterNetwork.pods.cidrBlocks: the provider's ["192.168.0.0/16"] gave way to this cluster's ["10.244.0.0/16"]
# warning: the endpoint changes from 10.77.0.2:6443 to 10.77.0.200:6443: existing workers, kube-proxy and kubeconfigs keep using the present one, so it must lead to the new machines too
# warning: kube-controller-manager --cloud-provider changes from none to external: with `external`, a new Node stays tainted until a cloud controller manager initializes it, and that controller may delete a legacy Node that is not Ready; no other value works from Kubernetes 1.31
# warning: kubelet --cloud-provider changes from none to external: with `external`, a new Node stays tainted until a cloud controller manager initializes it, and that controller may delete a legacy Node that is not Ready; no other value works from Kubernetes 1.31
# warning: kubelet --manifest-url-header is not carried over, and changes from a value that is not shown to none: it may hold a credential, and the template is meant for Git; add it yourself if it holds none
# warning: kubelet --node-labels is not carried over, and changes from a=b to none: it describes this node
# warning: the ClusterResourceSet storage changes from none to installing csi-driver: that happens when the gate opens; if the cluster has such a network plugin, cloud controller or storage driver already, remove this from the template
# warning: joinConfiguration.nodeRegistration.kubeletExtraArgs differs from the initConfiguration's, so machines that join later differ from this plan
# warning: the template leaves out the provider's credentials (Secret cloud-login); apply them from /run/provider.yaml outside Git, or add `--provider-secrets provider-secrets.yaml` to get them in a file of their own
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: prod
  annotations:
    etcd-handoff/legacy-endpoint: "10.77.0.2:6443"
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  clusterNetwork:
    pods:
      cidrBlocks:
      - "10.244.0.0/16"
    services:
      cidrBlocks:
      - "10.96.0.0/12"
    serviceDomain: cluster.local
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: KubeadmControlPlane
    name: prod
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: VSphereCluster
    name: prod
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: VSphereCluster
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
        kind: VSphereMachineTemplate
        name: prod
  kubeadmConfigSpec:
    clusterConfiguration:
      controllerManager:
        extraArgs:
        - name: cloud-provider
          value: external
        - name: allocate-node-cidrs
          value: "true"
        - name: cluster-name
          value: lab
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
    initConfiguration:
      nodeRegistration:
        name: "{{ local_hostname }}"
        kubeletExtraArgs:
        - name: cloud-provider
          value: external
    preKubeadmCommands:
    - "echo \"127.0.0.1 {{ local_hostname }} localhost\" >>/etc/hosts"
    - "etcd-handoff prekubeadm --members 1 'https://10.77.0.3:2379' || exit 1"
    files:
    - path: /etc/kubernetes/manifests/kube-vip.yaml
      content: |
        kind: Pod
        metadata: {name: kube-vip}
        spec: {containers: [{name: kube-vip, env: [{name: address, value: 10.77.0.200}]}]}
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
    postKubeadmCommands:
    - etcd-handoff postkubeadm || exit 1
---
apiVersion: addons.cluster.x-k8s.io/v1beta2
kind: ClusterResourceSet
metadata:
  name: storage
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  clusterSelector:
    matchLabels:
      cluster.x-k8s.io/cluster-name: prod
  resources:
  - kind: ConfigMap
    name: csi-driver
---
apiVersion: addons.cluster.x-k8s.io/v1beta2
kind: ClusterResourceSet
metadata:
  name: for-others
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  clusterSelector:
    matchLabels:
      cni: calico
  resources:
  - kind: ConfigMap
    name: calico
