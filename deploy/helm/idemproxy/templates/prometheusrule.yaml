{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "idemproxy.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "idemproxy.labels" . | fromYaml | merge (dict) .Values.prometheusRule.labels | toYaml | nindent 4 }}
{{- /* The chart's alerts.yaml is a link to deploy/alerts.yaml, which `helm package` follows. */}}
{{- $rules := .Files.Get "alerts.yaml" | fromYaml }}
spec:
  groups: {{- required "alerts.yaml in the chart must lead to deploy/alerts.yaml" $rules.groups | toYaml | nindent 4 }}
{{- end }}
