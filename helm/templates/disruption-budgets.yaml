{{- range $name := include "histoaudit.served" . | splitList " " }}
{{- $part := dict "root" $ "name" $name }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: 1 {{- /* unlike a minimum, this lets a node with the only replica drain */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "histoaudit.selector" $part | nindent 6 }}
{{- end }}
