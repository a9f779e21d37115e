# The habits of the providers' classes, on the Docker provider's kinds: a control plane without lists of
# commands, patches that set whole lists, names that Cluster API makes up, and Ignition by a variable.
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata: {name: shared}
spec:
  infrastructure:
    templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: DevClusterTemplate, name: shared}
  controlPlane:
    templateRef: {apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: KubeadmControlPlaneTemplate, name: shared}
    machineInfrastructure:
      templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: DevMachineTemplate, name: shared}
  variables:
  - {name: flatcar, required: false, schema: {openAPIV3Schema: {type: boolean, default: false}}}
  - {name: banner, required: false, schema: {openAPIV3Schema: {type: string, default: "site: none"}}}
  patches:
  - name: flatcar
    enabledIf: "{{ .flatcar }}"
    definitions:
    - selector: &control-plane
        {apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: KubeadmControlPlaneTemplate, matchResources: {controlPlane: true}}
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
    - selector: *control-plane
      jsonPatches:
      - {op: add, path: /spec/template/spec/kubeadmConfigSpec/files, value: []}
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
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata: {name: shared}
spec:
  template:
    spec:
      kubeadmConfigSpec:
        clusterConfiguration:
          scheduler: {extraArgs: [{name: profiling, value: "false"}]}
        initConfiguration:
          skipPhases: [preflight]
          nodeRegistration: {kubeletExtraArgs: [{name: provider-id, value: "lab://{{ local_hostname }}"}]}
        joinConfiguration:
          nodeRegistration: {kubeletExtraArgs: [{name: provider-id, value: "lab://{{ local_hostname }}"}]}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: DevClusterTemplate
metadata: {name: shared}
spec: {template: {spec: {backend: {docker: {}}}}}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: DevMachineTemplate
metadata: {name: shared}
spec: {template: {spec: {backend: {docker: {customImage: node}}}}}
