apiVersion: v1
kind: Service
metadata:
  name: {{ include "idemproxy.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "idemproxy.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "idemproxy.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: proxy}
