# warning: Cluster spec.topology.version: the provider's v1.34.1 gave way to this cluster's v1.34.3
# warning: KubeadmControlPlane spec.kubeadmConfigSpec.clusterConfiguration.scheduler.extraArgs[profiling]: the provider's false gave way to this cluster's none
# warning: kubelet --manifest-url-header is not carried over, and changes from a value that is not shown to none: it may hold a credential, and the template is meant for Git; add it yourself if it holds none
# warning: kubelet --node-labels is not carried over, and changes from a=b to none: it describes this node
# warning: kubelet --provider-id changes from none to lab://{{ local_hostname }}
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: DevClusterTemplate
metadata:
  name: prod-shared
  annotations:
    etcd-handoff/copy-of: shared
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  template:
    spec:
      backend:
        docker: {}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata:
  name: prod-shared
  annotations:
    etcd-handoff/copy-of: shared
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  template:
    spec:
      kubeadmConfigSpec:
        clusterConfiguration:
          scheduler:
            extraArgs:
            - name: profiling
              value: "false"
        initConfiguration:
          skipPhases:
          - preflight
          nodeRegistration:
            kubeletExtraArgs:
            - name: provider-id
              value: "lab://{{ local_hostname }}"
        joinConfiguration:
          nodeRegistration:
            kubeletExtraArgs:
            - name: provider-id
              value: "lab://{{ local_hostname }}"
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: DevMachineTemplate
metadata:
  name: prod-shared
  annotations:
    etcd-handoff/copy-of: shared
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  template:
    spec:
      backend:
        docker:
          customImage: node
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: prod-shared
  annotations:
    etcd-handoff/copy-of: shared
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  infrastructure:
    templateRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
      kind: DevClusterTemplate
      name: prod-shared
  controlPlane:
    templateRef:
      apiVersion: controlplane.cluster.x-k8s.io/v1beta2
      kind: KubeadmControlPlaneTemplate
      name: prod-shared
    machineInfrastructure:
      templateRef:
        apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
        kind: DevMachineTemplate
        name: prod-shared
  variables:
  - name: flatcar
    required: false
    schema:
      openAPIV3Schema:
        type: boolean
        default: false
  - name: banner
    required: false
    schema:
      openAPIV3Schema:
        type: string
        default: "site: none"
  patches:
  - name: flatcar
    enabledIf: "{{ .flatcar }}"
    definitions:
    - selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources:
          controlPlane: true
      jsonPatches:
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec
        valueFrom:
          template: |
            {{- $release := semver .builtin.controlPlane.version }}
            format: ignition
            preKubeadmCommands: ["echo {{ $release.Major }}.{{ $release.Minor }}"]
  - name: files
    definitions:
    - selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources:
          controlPlane: true
      jsonPatches:
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/files
        value: []
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/files/-
        valueFrom:
          template: |
            path: /etc/lab/banner
            content: {{ printf "%q" (regexReplaceAll "(site:).*" .banner (printf "$1 %s" .builtin.cluster.name)) }}
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/files/-
        valueFrom:
          template: |
            path: /etc/lab/control-plane
            content: {{ .builtin.controlPlane.name }}
  - name: etcdHandoffOfThisCluster
    description: The hooks of etcd-handoff, and the settings of the cluster that was adopted
    definitions:
    - selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources:
          controlPlane: true
      jsonPatches:
      - op: remove
        path: /spec/template/spec/kubeadmConfigSpec/clusterConfiguration/scheduler
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/clusterConfiguration/imageRepository
        value: registry.k8s.io
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/clusterConfiguration/encryptionAlgorithm
        value: ECDSA-P256
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/clusterConfiguration/etcd
        value:
          local:
            imageTag: "3.5.30-0"
            extraArgs:
            - name: quota-backend-bytes
              value: "4294967296"
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/clusterConfiguration/apiServer
        value:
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
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/clusterConfiguration/controllerManager
        value:
          extraArgs:
          - name: allocate-node-cidrs
            value: "true"
          - name: cluster-name
            value: lab
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/files/-
        value:
          path: /etc/kubernetes/settings/audit.yaml
          owner: root:root
          permissions: "0600"
          content: |
            apiVersion: audit.k8s.io/v1
            kind: Policy
            rules:
            - level: None
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/files/-
        value:
          path: /etc/kubernetes/settings/encryption.yaml
          owner: root:root
          permissions: "0600"
          encoding: base64
          contentFrom:
            secret:
              name: prod-files
              key: etc_.kubernetes_.settings_.encryption.yaml
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/preKubeadmCommands
        value:
        - "etcd-handoff prekubeadm --members 3 'https://10.77.0.3:2379' || exit 1"
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/postKubeadmCommands
        value:
        - etcd-handoff postkubeadm --hold || exit 1
    - selector:
        apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
        kind: DevMachineTemplate
        matchResources:
          controlPlane: true
      jsonPatches:
      - op: add
        path: /spec/template/spec/backend/docker/bootstrapTimeout
        value: "1h0m0s"
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: prod
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  topology:
    classRef:
      name: prod-shared
    version: v1.34.3
    controlPlane:
      replicas: 3
    variables:
    - name: flatcar
      value: false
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
