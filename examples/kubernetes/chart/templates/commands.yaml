{{- if .Values.commands.enabled }}
{{- /* The API behind `kubectl rdmashim`. Its certificate is made once, and upgrades keep it. */}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace "rdmashim-commands").data }}
{{- if not $tls }}
{{- $name := printf "rdmashim-commands.%s.svc" .Release.Namespace }}
{{- $ca := genCA "rdmashim" 3650 }}
{{- $signed := genSignedCert "rdmashim-commands" nil (list $name) 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: rdmashim-commands
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
type: kubernetes.io/tls
data: {{ toJson $tls }}
---
apiVersion: v1
kind: Service
metadata:
  name: rdmashim-commands
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
spec:
  selector: {{- include "rdmashim.selector" "commands" | nindent 4 }}
  ports: [{port: 443, targetPort: 9444}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rdmashim-commands
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.commands.replicas | default .Values.admission.replicas }}
  selector:
    matchLabels: {{- include "rdmashim.selector" "commands" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rdmashim.selector" "commands" | nindent 8 }}
      annotations: {checksum/certificate: {{ get $tls "tls.crt" | sha256sum | quote }}}
    spec:
      serviceAccountName: rdmashim-commands
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- include "rdmashim.scheduling" .Values.admission | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "rdmashim.selector" "commands" | nindent 14 }}
      containers:
        - name: commands
          {{- include "rdmashim.image" . | nindent 10 }}
          args:
            - commands
            - --port=9444
            - --certificate=/certificate
            - --key=/key/agent.key
            - --agents-port={{ .Values.agent.peerPort | default 9478 }}
          # Only the API server can complete a handshake.
          readinessProbe: {tcpSocket: {port: 9444}, timeoutSeconds: 5}
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {{ toJson .Values.commands.resources }}
          volumeMounts: [{name: certificate, mountPath: /certificate}, {name: key, mountPath: /key}]
          # The key's file must be its reader's alone, and the kubelet gives it to root.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: certificate, secret: {secretName: rdmashim-commands}}
        - name: key
          secret:
            secretName: {{ .Values.existingKeySecret | default "rdmashim-key" | quote }}
            items: [{key: agent.key, path: agent.key, mode: 0400}]
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.commands.rdmashim
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
spec:
  group: commands.rdmashim
  version: v1
  groupPriorityMinimum: 100
  versionPriority: 100
  caBundle: {{ get $tls "ca.crt" }}
  service: {namespace: {{ .Release.Namespace | quote }}, name: rdmashim-commands}
{{- end }}
