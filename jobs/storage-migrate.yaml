# Runs `storage migrate` in the cluster that it migrates. See docs/storage-migrate.md.
# Set the image and the resources, and narrow the first rule to those resources.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: storage-migrate
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: etcd-handoff:storage-migrate
rules:
  - apiGroups: ["*"]
    resources: ["*"]
    verbs: [list, patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions/status]
    verbs: [patch]
  - apiGroups: [storagemigration.k8s.io]
    resources: [storageversionmigrations]
    verbs: [get, list, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: etcd-handoff:storage-migrate
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: etcd-handoff:storage-migrate
subjects:
  - kind: ServiceAccount
    name: storage-migrate
    namespace: kube-system
---
apiVersion: batch/v1
kind: Job
metadata:
  name: storage-migrate
  namespace: kube-system
spec:
  backoffLimit: 2
  template:
    spec:
      serviceAccountName: storage-migrate
      restartPolicy: Never
      containers:
        - name: etcd-handoff
          image: etcd-handoff/job # from image/job.Dockerfile
          imagePullPolicy: IfNotPresent
          args: [storage, migrate, secrets]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
