# warning: Cluster spec.clusterNetwork.pods.cidrBlocks: the provider's ["192.168.0.0/16"] gave way to this cluster's ["10.244.0.0/16"]
# warning: KubeadmControlPlane spec.kubeadmConfigSpec.clusterConfiguration.networking: the provider's {"podSubnet":"172.16.0.0/16"} gave way to this cluster's {"dnsDomain":"cluster.local","podSubnet":"10.244.0.0/16","serviceSubnet":"10.96.0.0/12"}
# warning: KubeadmControlPlane spec.kubeadmConfigSpec.clusterConfiguration.apiServer.extraArgs[kubelet-preferred-address-types]: the provider's Hostname gave way to this cluster's InternalIP,ExternalIP,Hostname
# warning: KubeadmControlPlane initConfiguration: the provider's kubelet --cluster-dns 10.0.0.10 gave way to this cluster's kubelet-config
# warning: KubeadmControlPlane spec.version: the provider's ${KUBERNETES_VERSION} gave way to this cluster's v1.34.3
# warning: apiserver.prod.example is loopback on the new machine, so the handoff cannot prove from there that the endpoint leads to it; try that from a worker, then run `etcd-handoff finish --skip-check endpoint`
# warning: the endpoint changes from 10.77.0.2:6443 to the one that the provider creates: existing workers, kube-proxy and kubeconfigs keep using the present one, so it must lead to the new machines too
# warning: kube-controller-manager --cloud-provider changes from none to external: with `external`, a new Node stays tainted until a cloud controller manager initializes it, and that controller may delete a legacy Node that is not Ready; no other value works from Kubernetes 1.31
# warning: etcd's data directory changes from /var/lib/etcd to /var/lib/disk/etcd
# warning: kubelet --cloud-provider changes from none to external: with `external`, a new Node stays tainted until a cloud controller manager initializes it, and that controller may delete a legacy Node that is not Ready; no other value works from Kubernetes 1.31
# warning: kubelet --manifest-url-header is not carried over, and changes from a value that is not shown to none: it may hold a credential, and the template is meant for Git; add it yourself if it holds none
# warning: kubelet --node-labels is not carried over, and changes from a=b to none: it describes this node
# warning: joinConfiguration.nodeRegistration.kubeletExtraArgs differs from the initConfiguration's, so machines that join later differ from this plan
# warning: the AWS provider would keep the new machines from the legacy hosts: it creates a new VPC; name the legacy one in spec.network.vpc.id and spec.network.subnets, or route between the two
# warning: the AWS provider would keep the new machines from the legacy hosts: its security groups admit 2379, 2380 and 6443 only from themselves; admit the legacy hosts in spec.network.additionalControlPlaneIngressRules, or attach their group with the machine template's additionalSecurityGroups
apiVersion: cluster.x-k8s.io/v1beta1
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
    apiVersion: controlplane.cluster.x-k8s.io/v1beta1
    kind: KubeadmControlPlane
    name: prod
  infrastructureRef:
    apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
    kind: AWSCluster
    name: prod
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: AWSCluster
metadata:
  name: prod
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  region: somewhere
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta1
kind: KubeadmControlPlane
metadata:
  name: prod
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  replicas: ${CONTROL_PLANE_MACHINE_COUNT}
  version: v1.34.3
  machineTemplate:
    infrastructureRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
      kind: AWSMachineTemplate
      name: prod
  kubeadmConfigSpec:
    clusterConfiguration:
      apiServer:
        timeoutForControlPlane: 20m
        extraArgs:
          service-account-issuer: https://issuer.example
          audit-log-path: "-"
          audit-policy-file: /etc/kubernetes/settings/audit.yaml
          encryption-provider-config: /etc/kubernetes/settings/encryption.yaml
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
          cloud-provider: external
          allocate-node-cidrs: "true"
          cluster-name: lab
      etcd:
        local:
          dataDir: /var/lib/disk/etcd
          imageTag: "3.5.30-0"
          extraArgs:
            quota-backend-bytes: "4294967296"
      imageRepository: registry.k8s.io
      encryptionAlgorithm: ECDSA-P256
    initConfiguration:
      nodeRegistration:
        name: "@@HOST@@"
        kubeletExtraArgs:
          cloud-provider: external
    preKubeadmCommands:
    - "echo '127.0.0.1 apiserver.prod.example' >>/etc/hosts"
    - "etcd-handoff prekubeadm --members 1 'https://10.77.0.3:2379' || exit 1"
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
    postKubeadmCommands:
    - etcd-handoff postkubeadm --hold || exit 1
