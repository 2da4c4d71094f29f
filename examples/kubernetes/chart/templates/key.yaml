{{- if not .Values.existingKeySecret }}
{{- /* It is made once, as `rdmashim-agent key` would, and upgrades keep it. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace "rdmashim-key").data }}
{{- $new := printf "rdmashim-key-1:%s\n" (randBytes 32 | sha256sum) }}
apiVersion: v1
kind: Secret
metadata:
  name: rdmashim-key
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
data: {{ $data | default (dict "agent.key" (b64enc $new)) | toJson }}
{{- end }}
