{{- range $name := include "histoaudit.served" . | splitList " " }}
{{- $part := dict "root" $ "name" $name }}
{{- with (get $.Values $name).autoscaling }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "histoaudit.name" $part }}}
  minReplicas: {{ .minReplicas | default 1 }}
  maxReplicas: {{ .maxReplicas }}
  {{- if .metrics }}
  metrics: {{ toJson .metrics }}
  {{- else }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ .cpuPercent | default 80 }}}}
  {{- end }}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 900} {{- /* a study leaves a service idle between its steps */}}
{{- end }}
{{- end }}
