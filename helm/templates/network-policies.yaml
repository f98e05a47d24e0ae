{{- define "histoaudit.peer" -}}
{podSelector: {matchLabels: {{ include "histoaudit.selector" . | fromYaml | toJson }}}}
{{- end }}

{{- define "histoaudit.externalPort" -}}
{{- if eq .name "postgresql" }}
{{- .root.Values.postgresql.port }}
{{- else }}
{{- $url := eq .name "s3" | ternary .root.Values.s3.endpoint .root.Values.prefect.apiUrl | urlParse }}
{{- regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (eq $url.scheme "https" | ternary 443 80) }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $services := include "histoaudit.services" . | splitList " " }}
{{- $served := include "histoaudit.served" . | splitList " " }}

{{- /* Who calls whom. Both directions of every policy follow from this. */}}
{{- $calls := dict "gateway" (list "s3" "prefect") "worker" (concat $services (list "s3" "prefect")) "test" $served }}
{{- range $services }}{{ $_ := set $calls . (list "s3") }}{{ end }}
{{- range include "histoaudit.bundled" . | splitList " " | compact }}
{{- $_ := set $calls . (eq . "prefect" | ternary (list "postgresql") list) }}
{{- end }}
{{- if .Values.gc.schedule }}{{ $_ := set $calls "gc" (list "s3") }}{{ end }}
{{- if not .Values.tls.existingSecret }}{{ $_ := set $calls "certificate" list }}{{ end }}

{{- range $name, $callees := $calls }}
{{- $part := dict "root" $ "name" $name }}
{{- $port := include "histoaudit.port" $part }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "histoaudit.selector" $part | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- range $caller, $itsCallees := $calls }}
    {{- if has $name $itsCallees }}
    - {ports: [{port: {{ $port }}}], from: [{{ include "histoaudit.peer" (dict "root" $ "name" $caller) }}]}
    {{- end }}
    {{- end }}
    {{- if eq $name "gateway" }}
    - {ports: [{port: {{ $port }}}]{{ with $policy.gatewayFrom }}, from: {{ toJson . }}{{ end }}}
    {{- end }}
    {{- with and (eq $name "prefect") $policy.prefectFrom }}
    - {ports: [{port: {{ $port }}}], from: {{ toJson . }}}
    {{- end }}
    {{- with and (has $name $served) $policy.metricsFrom }}
    - {ports: [{port: metrics}], from: {{ toJson . }}}
    {{- end }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $callees }}
    {{- $callee := dict "root" $ "name" . }}
    {{- if hasKey $calls . }}
    - {ports: [{port: {{ include "histoaudit.port" $callee }}}], to: [{{ include "histoaudit.peer" $callee }}]}
    {{- else }}
    - {ports: [{port: {{ include "histoaudit.externalPort" $callee }}}]{{ with $policy.externalTo }}, to: {{ toJson . }}{{ end }}}
    {{- end }}
    {{- end }}
    {{- if and (eq $name "worker") (not $.Values.weights.volume) }}
    - ports: [{port: 443}] {{- /* to download starting weights */}}
    {{- end }}
    {{- if eq $name "certificate" }}
    - ports: [{port: 443}, {port: 6443}, {port: 8443}] {{- /* the API server, which no selector can name */}}
    {{- end }}
    {{- with $policy.extraEgress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
