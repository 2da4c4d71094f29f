{{- /* An agent relays --all-nodes from its own node, and so lists the nodes too. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rdmashim-commands
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rdmashim-commands
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rdmashim-commands}
subjects:
  - {kind: ServiceAccount, name: rdmashim-agent, namespace: {{ .Release.Namespace | quote }}}
{{- if .Values.commands.enabled }}
  - {kind: ServiceAccount, name: rdmashim-commands, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rdmashim-commands
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
---
# For the authority that has signed the API server's certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rdmashim-commands
  namespace: kube-system
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: [{kind: ServiceAccount, name: rdmashim-commands, namespace: {{ .Release.Namespace | quote }}}]
---
# Whoever may view a namespace gets this there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rdmashim-viewer
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [commands.rdmashim], resources: [queries], verbs: [create]}
---
# `changes` is in no namespace, so only a ClusterRoleBinding grants it. No tenant can lift its own cut.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rdmashim-operator
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
rules:
  - {apiGroups: [commands.rdmashim], resources: [queries, changes], verbs: [create]}
{{- end }}
