{{- if .Values.dashboard.enabled }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $by := "max by (job_namespace, job_name, metric, phase, waiting_for)" }}
{{- $series := `shoal_${1}{job_namespace=~"$$namespace", job_name=~"$$job"}` }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "shoal.labelled" (list . .Values.dashboard.labels "dashboards") | nindent 2 }}
data:
  {{- range $name, $board := .Files.Get "dashboards.yaml" | fromYaml }}
  {{- $panels := list }}
  {{- range $at, $panel := $board.panels }}
    {{- $targets := list }}
    {{- range $legend, $query := $panel.queries | default (dict "" $panel.query) }}
      {{- $legend = $panel.legend | default (printf "%s %s" (ternary "{{job_name}}" "" (contains "<" $query)) $legend | trim) }}
      {{- $query = regexReplaceAll `<\+(\w+)>` $query (printf "%s (rate(%s[$$__rate_interval]))" $by $series) }}
      {{- $query = regexReplaceAll `<(\w+)>` $query (printf "%s (%s)" $by $series) }}
      {{- $targets = append $targets (dict "refId" (printf "%c" (add 65 (len $targets))) "expr" $query "legendFormat" $legend) }}
    {{- end }}
    {{- $place := dict "x" (mul 8 (mod $at 3)) "y" (mul 8 (div $at 3)) "w" 8 "h" 8 }}
    {{- $fields := dict "defaults" (dict "unit" ($panel.unit | default "none")) "overrides" list }}
    {{- $panels = append $panels (dict "id" (add1 $at) "type" "timeseries" "title" $panel.title "description" ($panel.about | default "")
          "datasource" $source "gridPos" $place "fieldConfig" $fields "targets" $targets) }}
  {{- end }}
  {{- $choice := dict "type" "query" "datasource" $source "refresh" 2 "multi" true "includeAll" true "allValue" ".*" "current" (dict "text" "All" "value" "$__all") }}
  {{- $variables := list (dict "name" "datasource" "type" "datasource" "query" "prometheus")
        (merge (dict "name" "namespace" "query" (printf "label_values(shoal_%s, job_namespace)" $board.jobsFrom)) $choice)
        (merge (dict "name" "job" "query" (printf `label_values(shoal_%s{job_namespace=~"$namespace"}, job_name)` $board.jobsFrom)) $choice) }}
  shoal-{{ $name }}.json: |
    {{- dict "uid" (printf "shoal-%s" $name) "title" $board.title "tags" (list "shoal") "schemaVersion" 39 "refresh" "10s"
          "time" (dict "from" "now-30m" "to" "now") "templating" (dict "list" $variables) "panels" $panels | toRawJson | nindent 4 }}
  {{- end }}
{{- end }}
