# warning: kubelet --manifest-url-header is not carried over, and changes from a value that is not shown to none: it may hold a credential, and the template is meant for Git; add it yourself if it holds none
# warning: kubelet --node-labels is not carried over, and changes from a=b to none: it describes this node
apiVersion: cluster.x-k8s.io/v1beta1
kind: Cluster
metadata:
  name: prod
  namespace: fleet
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  controlPlaneRef:
    apiVersion: controlplane.cluster.x-k8s.io/v1beta1
    kind: KubeadmControlPlane
    name: prod-control-plane
  infrastructureRef:
    apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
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
apiVersion: controlplane.cluster.x-k8s.io/v1beta1
kind: KubeadmControlPlane
metadata:
  name: prod-control-plane
  namespace: fleet
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  replicas: 3
  machineTemplate:
    infrastructureRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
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
            quota-backend-bytes: "4294967296"
      apiServer:
        extraArgs:
          audit-log-path: "-"
          audit-policy-file: /etc/kubernetes/settings/audit.yaml
          encryption-provider-config: /etc/kubernetes/settings/encryption.yaml
          service-account-issuer: https://issuer.example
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
          allocate-node-cidrs: "true"
          cluster-name: lab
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
    - path: /etc/etcd-handoff/source
      owner: root:root
      permissions: "0644"
      content: |
        0000000000000000000000000000000000000000000000000000000000000000 https://files.example/e
    - path: /etc/etcd-handoff/fetch-and-run
      owner: root:root
      permissions: "0644"
      content: |
        #!/bin/sh
        # Runs etcd-handoff on an image that lacks it, after checking the download's SHA-256.
        set -eu

        directory=/usr/local/bin
        [ -w $directory ] || directory=/opt/bin
        binary=$directory/etcd-handoff
        read -r sha256 url </etc/etcd-handoff/source

        has_pinned_checksum() { [ -f "$1" ] && [ "$(sha256sum <"$1" | cut -d' ' -f1)" = "$sha256" ]; }

        if ! has_pinned_checksum $binary; then
          # Only the first machine needs the binary, so later ones do not depend on the URL.
          grep -qs 'kind: InitConfiguration' /run/kubeadm/kubeadm.yaml /etc/kubeadm.yml || exit 0
          mkdir -p $directory
          trap 'rm -f $binary.part' EXIT
          curl --fail --silent --show-error --location --globoff --retry 5 --max-time 300 --output $binary.part --url "$url"
          if ! has_pinned_checksum $binary.part; then
            echo "etcd-handoff: the download's SHA-256 is not $sha256; correct /etc/etcd-handoff/source in the template" >&2
            exit 1
          fi
          chmod 755 $binary.part
          mv $binary.part $binary
        fi
        exec $binary "$@"
    preKubeadmCommands:
    - "sh /etc/etcd-handoff/fetch-and-run prekubeadm --members 3 'https://10.77.0.3:2379' || exit 1"
    postKubeadmCommands:
    - sh /etc/etcd-handoff/fetch-and-run postkubeadm --hold || exit 1
  version: v1.34.3
