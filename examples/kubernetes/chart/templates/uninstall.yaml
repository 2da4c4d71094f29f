apiVersion: v1
kind: ServiceAccount
metadata:
  name: rdmashim-uninstall
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rdmashim-uninstall
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], resourceNames: [rdmashim], verbs: [delete]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingadmissionpolicybindings]
    resourceNames: [rdmashim]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rdmashim-uninstall
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
rules: [{apiGroups: [coordination.k8s.io], resources: [leases], verbs: [deletecollection]}]
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: rdmashim-uninstall
  {{- if eq . "Role" }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "rdmashim.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: rdmashim-uninstall}
subjects: [{kind: ServiceAccount, name: rdmashim-uninstall, namespace: {{ $.Release.Namespace | quote }}}]
{{- end }}
---
# It has the agents restore their nodes, before Helm deletes them. If it fails, its log says why.
apiVersion: batch/v1
kind: Job
metadata:
  name: rdmashim-uninstall
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "rdmashim.selector" "uninstall" | nindent 8 }}
    spec:
      serviceAccountName: rdmashim-uninstall
      restartPolicy: Never
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- include "rdmashim.scheduling" .Values.admission | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "rdmashim.image" . | nindent 10 }}
          args: [uninstall, --namespace={{ .Release.Namespace }}, --seconds={{ int .Values.uninstallSeconds }}]
          resources: {{ toJson .Values.admission.resources }}
          {{- include "rdmashim.unprivileged" . | nindent 10 }}
