{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "idemproxy.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "idemproxy.labels" . | fromYaml | merge (dict) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "idemproxy.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: idemproxy-admin
      interval: {{ .Values.podMonitor.interval }}
{{- end }}
