{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "shoal.labelled" (list . .Values.podMonitor.labels "operator") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "shoal.selector" (list . "operator") | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: {{ .Values.podMonitor.interval | quote }}}
{{- end }}
{{- if .Values.alerts.enabled }}
{{- $rules := .Files.Get "alerts.yaml" | fromYaml }}
{{- range (first $rules.groups).rules }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" $.Values.alerts.runbookUrl (lower .alert)) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "shoal.labelled" (list . .Values.alerts.labels "alerts") | nindent 2 }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
