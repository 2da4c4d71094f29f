# Refuses a pod that would not be confined. It needs Kubernetes 1.30 or later.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: rdmashim}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # None of the fields below can be changed later.
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  validations:
    - expression: has(object.spec.runtimeClassName) && object.spec.runtimeClassName == 'rdmashim'
      message: "this pod would run unconfined; set runtimeClassName: rdmashim"
    - expression: "!has(object.spec.volumes) || object.spec.volumes.all(one, !has(one.hostPath))"
      message: "with a hostPath volume a pod could change the node's policies; use another kind"
    - expression: "!has(object.spec.hostPID) || !object.spec.hostPID"
      message: "with hostPID a pod could reach the node's own processes; leave it out"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: rdmashim}
spec:
  policyName: rdmashim
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchExpressions:
        # System pods are privileged, which rdmashim refuses. They are exempt by the name of their
        # namespace, which unlike another label no tenant can set. Create each namespace that you
        # list, or a tenant could.
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: [kube-system, rdmashim-system]
