# Runs `member replace` in the namespace of an etcd StatefulSet. See docs/repair.md.
# Set the image, and the names in the arguments and in the Role.
# For Kubermatic, also apply member-replace-kubermatic.yaml.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: member-replace
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: member-replace
rules:
  - apiGroups: [apps]
    resources: [statefulsets]
    resourceNames: [etcd]
    verbs: [get, patch]
  # Every pod of the StatefulSet. Kubernetes 1.35 and later ask for `create` too.
  - apiGroups: [""]
    resources: [pods/portforward]
    resourceNames: [etcd-0, etcd-1, etcd-2]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [pods]
    resourceNames: [etcd-0, etcd-1, etcd-2]
    verbs: [get]
  # The member's own pod and data claim.
  - apiGroups: [""]
    resources: [pods]
    resourceNames: [etcd-0]
    verbs: [delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    resourceNames: [data-etcd-0]
    verbs: [get, delete]
  # The CA and the client certificate that etcd's pods mount. Add a rule if a ConfigMap holds the CA.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [etcd-tls]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: member-replace
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: member-replace
subjects:
  - kind: ServiceAccount
    name: member-replace
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: member-replace-snapshot
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: member-replace
spec:
  # Each try resumes the one before.
  backoffLimit: 3
  # A usage error or a refusal would only repeat.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {operator: In, values: [2, 3]}
  template:
    spec:
      serviceAccountName: member-replace
      restartPolicy: Never
      securityContext:
        fsGroup: 65532
      containers:
        - name: etcd-handoff
          # Built from image/job.Dockerfile. To pull it, name your own registry and set IfNotPresent.
          image: etcd-handoff/job
          imagePullPolicy: Never
          args: [member, replace, etcd-0, --statefulset=etcd, --snapshot-dir=/snapshot]
          volumeMounts:
            - {name: snapshot, mountPath: /snapshot}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: snapshot
          persistentVolumeClaim: {claimName: member-replace-snapshot}
