# Runs `member replace` in the namespace of an etcd StatefulSet. See docs/member-replace.md.
# Set the image, the member and the StatefulSet. For Kubermatic, also apply member-replace-kubermatic.yaml.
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
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods, persistentvolumeclaims]
    verbs: [get, list, delete]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
  # For the certificates that etcd's pods mount. Narrow this with resourceNames.
  - apiGroups: [""]
    resources: [secrets, configmaps]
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
          image: etcd-handoff/job # from image/job.Dockerfile
          imagePullPolicy: IfNotPresent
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
