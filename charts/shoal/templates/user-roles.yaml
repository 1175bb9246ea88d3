{{- range $role, $into := dict "viewer" (list "view") "editor" (list "edit" "admin") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "shoal.metadata" (list $ $role) | nindent 2 }}
    {{- range $into }}
    rbac.authorization.k8s.io/aggregate-to-{{ . }}: {{ $.Values.rbac.aggregate | quote }}
    {{- end }}
rules:
  - {apiGroups: [shoal.dev], resources: [trainingjobs, flinstances, trainingjobs/scale, flinstances/scale], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods, pods/log, events], verbs: [get, list, watch]}
  {{- if eq $role "editor" }}
  - {apiGroups: [shoal.dev], resources: [trainingjobs, flinstances], verbs: [create, update, patch, delete, deletecollection]}
  - {apiGroups: [shoal.dev], resources: [trainingjobs/scale, flinstances/scale], verbs: [update, patch]}
  {{- end }}
{{- end }}
