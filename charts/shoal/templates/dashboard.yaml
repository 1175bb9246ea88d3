{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "shoal.metadata" (list . "dashboards") | nindent 2 }}
    {{- range $label, $value := .Values.dashboard.labels }}
    {{ $label | quote }}: {{ $value | quote }}
    {{- end }}
  namespace: {{ .Release.Namespace }}
data:
  {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
