# Moves a CRD's objects to its storage version, from within the cluster. See docs/repair.md.
# Set the image, and put your resource for widgets.example.com throughout.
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
  - apiGroups: [example.com]
    resources: [widgets]
    verbs: [list, patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [widgets.example.com]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions/status]
    resourceNames: [widgets.example.com]
    verbs: [patch]
  # They show whether the resource is encrypted.
  - nonResourceURLs: [/metrics]
    verbs: [get]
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
  # A usage error or a refusal would only repeat.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {operator: In, values: [2, 3]}
  template:
    spec:
      serviceAccountName: storage-migrate
      restartPolicy: Never
      containers:
        - name: etcd-handoff
          # Built from image/job.Dockerfile. To pull it, name your own registry and set IfNotPresent.
          image: etcd-handoff/job
          imagePullPolicy: Never
          args: [storage, migrate, widgets.example.com, --method=rewrite]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
