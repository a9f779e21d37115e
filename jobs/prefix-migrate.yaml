# Runs `prefix migrate` beside an etcd that is hosted in this cluster. See docs/repair.md.
# Set the image, the prefixes, the endpoint and the Secret. Stop the old prefix's API servers first.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: prefix-migrate-backup
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi # each try saves one snapshot
---
apiVersion: batch/v1
kind: Job
metadata:
  name: prefix-migrate
spec:
  backoffLimit: 2
  # A usage error or a refusal would only repeat.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {operator: In, values: [2, 3]}
  template:
    spec:
      automountServiceAccountToken: false
      restartPolicy: Never
      securityContext:
        fsGroup: 65532
      containers:
        - name: etcd-handoff
          # Built from image/job.Dockerfile. To pull it, name your own registry and set IfNotPresent.
          image: etcd-handoff/job
          imagePullPolicy: Never
          args:
            - prefix
            - migrate
            - --backup-file=/backup/before-prefix-migrate.db
            - --old-registry-prefix=/registry/garden.sapcloud.io
            - --new-registry-prefix=/registry-gardener
            - --endpoints=https://etcd:2379
            - --ca=/tls/ca.crt
            - --cert=/tls/tls.crt
            - --key=/tls/tls.key
          volumeMounts:
            - {name: backup, mountPath: /backup}
            - {name: tls, mountPath: /tls, readOnly: true}
          resources:
            requests: {cpu: 500m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: backup
          persistentVolumeClaim: {claimName: prefix-migrate-backup}
        - name: tls
          secret: {secretName: etcd-tls}
