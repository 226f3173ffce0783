{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "idemproxy.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "idemproxy.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  # Every replica is unready while the upstream is down, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "idemproxy.selector" . | nindent 6 }}
{{- end }}
