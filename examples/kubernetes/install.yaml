# Installs rdmashim on every node that runs containerd, and keeps /etc/rdmashim there in step with
# the ConfigMap. Only the image's name needs changing; installer.Dockerfile builds it.
apiVersion: v1
kind: Namespace
metadata:
  name: rdmashim-system
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: rdmashim}
handler: rdmashim
# A pod's broker runs in the pod's cgroup.
overhead:
  podFixed: {memory: 32Mi}
---
# Each key is a file in /etc/rdmashim:
#   policy.toml          the ceiling
#   namespace.NAME.toml  tenants/namespace/NAME.toml
#   policies.NAME.toml   policies/NAME.toml, which the annotation rdmashim.policy selects
#   hosts                the nodes' addresses, for "host:" peers
apiVersion: v1
kind: ConfigMap
metadata: {name: rdmashim, namespace: rdmashim-system}
data:
  policies.perftest.toml: |
    rdma.limits.qps = 64
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: rdmashim, namespace: rdmashim-system}
spec:
  selector:
    matchLabels: {app: rdmashim}
  template:
    metadata:
      labels: {app: rdmashim}
    spec:
      hostNetwork: true
      hostPID: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      tolerations: [{operator: Exists}]
      containers:
        - name: installer
          image: rdmashim-installer
          imagePullPolicy: IfNotPresent
          command: [sh, /package/usr/share/doc/rdmashim/examples/kubernetes/installer.sh]
          securityContext: {privileged: true}
          readinessProbe:
            exec: {command: [test, -e, /tmp/installed]}
          volumeMounts:
            - {name: host, mountPath: /host}
            - {name: config, mountPath: /config}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: config, configMap: {name: rdmashim}}
