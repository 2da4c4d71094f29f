apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rdmashim-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "rdmashim.selector" "agent" | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson .Values.agent.maxUnavailable }}}
  template:
    metadata:
      labels: {{- include "rdmashim.selector" "agent" | nindent 8 }}
    spec:
      serviceAccountName: rdmashim-agent
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- include "rdmashim.scheduling" .Values.agent | nindent 6 }}
      # It enters the node's mount namespace, and so is root there.
      hostPID: true
      hostNetwork: true
      containers:
        - name: agent
          {{- include "rdmashim.image" . | nindent 10 }}
          args:
            - node
            - --node=$(NODE)
            - --pod=$(POD)
            - --namespace={{ .Release.Namespace }}
            - --config-map={{ include "rdmashim.configMap" . }}
            - --log-size={{ .Values.log.size }}
            - --logs-kept={{ .Values.log.kept }}
            - --port={{ .Values.agent.port }}
            - --listen=[$(ADDRESS)]:{{ .Values.agent.peerPort | default 9478 }}
            - --key=/key/agent.key
            {{- if .Values.metrics.enabled }}
            - --metrics
            - --address=$(ADDRESS)
            {{- end }}
            - --configure-engine={{ .Values.engine.configure }}
            {{- range $key, $value := pick .Values.engine "handler" "socket" "config" "unit" }}
            {{- if $value }}
            - {{ printf "--engine-%s=%s" $key $value | quote }}
            {{- end }}
            {{- end }}
          env:
            - {name: RDMASHIM_INSTALL_DIR, value: {{ quote .Values.installDir }}}
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: ADDRESS, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          {{- if .Values.metrics.enabled }}
          ports: [{name: metrics, containerPort: {{ .Values.agent.port }}}]
          {{- end }}
          readinessProbe:
            httpGet:
              path: /ready
              port: {{ .Values.agent.port }}
              {{- if not .Values.metrics.enabled }}
              host: 127.0.0.1
              {{- end }}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.agent.resources }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts: [{name: key, mountPath: /key, readOnly: true}]
      volumes:
        - name: key
          secret:
            secretName: {{ .Values.existingKeySecret | default "rdmashim-key" | quote }}
            items: [{key: agent.key, path: agent.key, mode: 0400}]
{{- if .Values.metrics.podMonitor }}
{{- if not .Values.metrics.enabled }}
{{- fail "metrics.podMonitor has nothing to scrape; set metrics.enabled too" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: rdmashim-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rdmashim.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "rdmashim.selector" "agent" | nindent 6 }}
  podMetricsEndpoints:
    # The labels namespace, pod and container are the tenant's, and not the agent's.
    - {port: metrics, honorLabels: true}
{{- end }}
