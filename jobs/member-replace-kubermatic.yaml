# Lets the Job of member-replace.yaml pause one Kubermatic Cluster. Put its name for xyz throughout.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: etcd-handoff:pause-xyz
rules:
  - apiGroups: [kubermatic.k8c.io, kubermatic.k8s.io]
    resources: [clusters]
    resourceNames: [xyz]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: etcd-handoff:pause-xyz
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: etcd-handoff:pause-xyz
subjects:
  - kind: ServiceAccount
    name: member-replace
    namespace: cluster-xyz
