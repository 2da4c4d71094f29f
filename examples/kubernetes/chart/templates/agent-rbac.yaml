apiVersion: v1
kind: ServiceAccount
metadata:
  name: rdmashim-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rdmashim-agent
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
rules:
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], resourceNames: [rdmashim], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rdmashim-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ include "rdmashim.configMap" . | quote }}]
    verbs: [get, list, watch]
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: rdmashim-agent
  {{- if eq . "Role" }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "rdmashim.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: rdmashim-agent}
subjects: [{kind: ServiceAccount, name: rdmashim-agent, namespace: {{ $.Release.Namespace | quote }}}]
{{- end }}
---
# RBAC cannot keep an agent to one label of its own node, so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rdmashim-agent
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:rdmashim-agent'
  variables:
    - {name: now, expression: "object.metadata.?labels.orValue({})"}
    - {name: before, expression: "oldObject.metadata.?labels.orValue({})"}
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: an agent may change only its own node
    - expression: >-
        object.spec == oldObject.spec &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.now.all(key, key == 'rdmashim.state' || variables.now[?key] == variables.before[?key]) &&
        variables.before.all(key, key == 'rdmashim.state' || key in variables.now)
      message: an agent may change only the label rdmashim.state
---
# Nor can it keep an agent from other Leases, such as those by which controllers elect a leader.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rdmashim-leases
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [leases]}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
  matchConditions:
    - name: by-rdmashim
      expression: request.userInfo.username.startsWith('system:serviceaccount:{{ .Release.Namespace }}:rdmashim-')
  validations:
    - expression: >-
        (request.operation == 'CREATE' ? object : oldObject).metadata.name.startsWith('rdmashim-v')
      message: an agent may change only the Leases of addresses
{{- range list "rdmashim-agent" "rdmashim-leases" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels: {{- include "rdmashim.labels" $ | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
