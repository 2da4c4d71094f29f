# A confined pod on each node, with the node's own addresses, in which to `kubectl exec` perftest.
# It needs a device plugin that offers rdma/hca, and an image that has perftest and its providers.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: perftest}
spec:
  selector:
    matchLabels: {app: perftest}
  template:
    metadata:
      labels: {app: perftest}
      annotations: {rdmashim.policy: perftest}
    spec:
      runtimeClassName: rdmashim
      hostNetwork: true
      terminationGracePeriodSeconds: 1
      containers:
        - name: perftest
          image: perftest
          imagePullPolicy: IfNotPresent
          command: [sleep, "100000"]
          securityContext: {capabilities: {add: [IPC_LOCK]}}
          resources: {limits: {rdma/hca: 1}}
