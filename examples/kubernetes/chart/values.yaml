# docs/kubernetes.md describes these. As they stand, rdmashim only observes, and only the namespaces
# that have the label rdmashim.confine=true.

image:
  repository: ""  # required; examples/kubernetes/Dockerfile builds the image
  tag: ""         # the chart's version if it is empty
  pullPolicy: IfNotPresent
imagePullSecrets: []

# /etc/rdmashim/policy.toml, which every pod is under. The Events come from its audit.file.
ceiling: |
  mode = "observe"

  [audit]
  file = "/var/log/rdmashim/audit.jsonl"
  flows = true
# The policy of a pod that names none.
defaultPolicy: ""
# A policy for each namespace, by its name: --set-file namespaces.physics=physics.toml
namespaces: {}
# Those that a pod selects with the annotation rdmashim.policy, by their names.
policies: {}
# The nodes' addresses, for "host:" peers.
hosts: ""
# The root of NVIDIA's driver container, if it is not /run/nvidia/driver.
nvidiaDriverRoot: ""
# A ConfigMap of your own in the release's namespace, in place of the six values above.
existingConfigMap: ""
# A Secret of your own there, whose agent.key is the file that `rdmashim-agent key` makes. Without
# it the chart makes a key, and so does each `helm template`.
existingKeySecret: ""

# Where a pod is refused unless it runs under rdmashim: in no namespace ("none"), in those with the
# label ("labelled"), or in "all".
deny: none
# No pod of these gets the RuntimeClass or is refused, nor of the release's own namespace. Create
# each one that you list, or a tenant could.
exemptNamespaces: [kube-system]

# What the RuntimeClass adds to each pod, for its broker.
overhead: {memory: 32Mi}

installDir: /opt/rdmashim
engine:
  # If false, the agent changes and restarts no engine, and only looks for a handler named rdmashim.
  configure: true
  # The agent finds out each of these that is empty.
  handler: ""  # the one to copy
  runtime: ""  # the OCI runtime that rdmashim-runtime calls
  socket: ""
  config: ""   # containerd's main file, or CRI-O's folder of drop-ins
  unit: ""

# Of an audit log in /var/log/rdmashim.
log: {size: 100MiB, kept: 4}

agent:
  # Pods with the RuntimeClass run only on these nodes.
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical
  resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 512Mi}}
  maxUnavailable: 10%
  port: 9477  # on the node; only its loopback address, unless metrics are enabled
  peerPort: 9478  # on the node's address, for the other agents

admission:
  replicas: 2
  timeoutSeconds: 10
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 512Mi}}

# The API behind `kubectl rdmashim`. Its pods are scheduled as those of admission are.
commands:
  enabled: true
  replicas: 0  # as many as admission has
  resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 1Gi}}

metrics:
  # Serves /metrics on each node's address, to anyone who can reach that. They name pods.
  enabled: false
  podMonitor: false  # for the Prometheus Operator

# How long `helm uninstall` waits for the nodes. Keep it below Helm's own --timeout.
uninstallSeconds: 240
