{{- range $name := cat (include "histoaudit.served" .) (include "histoaudit.bundled" .) | trim | splitList " " }}
{{- $part := dict "root" $ "name" $name }}
{{- $isServed := include "histoaudit.served" $ | splitList " " | has $name }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
  {{- with and (eq $name "gateway") $.Values.gateway.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if eq $name "gateway" }}
  type: {{ $.Values.gateway.service.type }}
  {{- else if $isServed }}
  clusterIP: None {{- /* the caller sees every replica, and chooses one for each call */}}
  {{- end }}
  selector:
    {{- include "histoaudit.selector" $part | nindent 4 }}
  ports:
    - {name: {{ $isServed | ternary "grpc" $name }}, port: {{ include "histoaudit.port" $part }}, appProtocol: tcp}
{{- end }}
