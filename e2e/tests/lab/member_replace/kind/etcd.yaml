# An etcd shaped like Kubermatic's before etcd-launcher: Parallel, RollingUpdate without a
# rollingUpdate block, and the initial state in a script. The test fills in the capital words.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: etcd}
spec:
  replicas: 3
  serviceName: etcd
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  selector: {matchLabels: {app: etcd}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
    - metadata: {name: backup}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
  template:
    metadata: {labels: {app: etcd}}
    spec:
      containers:
        - name: etcd
          image: THE_IMAGE
          command:
            - /bin/sh
            - -ec
            - |
              export INITIAL_STATE="new"
              peer() { echo "http://$1.etcd.THE_NAMESPACE.svc.cluster.local:2380"; }
              # THE_LAUNCHER
              exec etcd --name=${POD_NAME} --data-dir="/var/run/etcd/pod_${POD_NAME}/" \
                --initial-cluster="etcd-0=`peer etcd-0`,etcd-1=`peer etcd-1`,etcd-2=`peer etcd-2`" \
                --initial-cluster-state=${INITIAL_STATE} \
                --initial-advertise-peer-urls=`peer ${POD_NAME}` --listen-peer-urls=http://0.0.0.0:2380 \
                --advertise-client-urls="https://${POD_NAME}.etcd.THE_NAMESPACE.svc.cluster.local:2379,https://${POD_IP}:2379" \
                --listen-client-urls "https://${POD_IP}:2379,https://127.0.0.1:2379" \
                --listen-metrics-urls=http://0.0.0.0:2378 \
                --trusted-ca-file /pki/ca/ca.crt --client-cert-auth \
                --cert-file /pki/tls/tls.crt --key-file /pki/tls/tls.key
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: ETCDCTL_CACERT, value: /pki/ca/ca.crt}
            - {name: ETCDCTL_CERT, value: /pki/tls/tls.crt}
            - {name: ETCDCTL_KEY, value: /pki/tls/tls.key}
          readinessProbe:
            httpGet: {path: /readyz, port: 2378}
            periodSeconds: 1
          volumeMounts:
            - {name: data, mountPath: /var/run/etcd}
            - {name: backup, mountPath: /backup}
            - {name: ca, mountPath: /pki/ca}
            - {name: tls, mountPath: /pki/tls}
            - {name: hosts, mountPath: /etc/hosts}
            - {name: shell, mountPath: /bin/sh}
            - {name: etcdctl, mountPath: /bin/etcdctl}
      volumes:
        - name: ca
          secret: {secretName: etcd-tls, items: [{key: ca.crt, path: ca.crt}]}
        - name: tls
          secret: {secretName: etcd-tls}
        - {name: hosts, hostPath: {path: /var/lab-hosts}}
        - {name: shell, hostPath: {path: /usr/bin/dash}}
        - {name: etcdctl, hostPath: {path: /usr/bin/etcdctl}}
