{{/* One certificate serves all parts, under each name that they are called by. */}}
{{- define "histoaudit.tls.hosts" -}}
{{- $hosts := .Values.tls.hosts }}
{{- range include "histoaudit.served" . | splitList " " }}
{{- $name := include "histoaudit.name" (dict "root" $ "name" .) }}
{{- $full := printf "%s.%s" $name $.Release.Namespace }}
{{- $hosts = concat $hosts (list $name $full (print $full ".svc") (print $full ".svc.cluster.local")) }}
{{- end }}
{{- join " " $hosts }}
{{- end }}

{{- define "histoaudit.tls.authority" -}}
{{ .Values.tls.authoritySecret | default (include "histoaudit.name" (dict "root" . "name" "authority")) }}
{{- end }}

{{/* Servers read their certificate once, so a new one gets a new secret, which makes the pods roll. */}}
{{- define "histoaudit.tls.secret" -}}
{{- $renewal := .Values.tls.renewal | default (dateInZone "2006" now "UTC") | toString }}
{{- $digest := list (include "histoaudit.tls.hosts" .) (include "histoaudit.tls.authority" .) $renewal | toJson | sha256sum }}
{{- .Values.tls.existingSecret | default (printf "%s-tls-%s" (include "histoaudit.fullname" .) (trunc 8 $digest)) }}
{{- end }}

{{/* As the keys are listed, a pod waits until the secret has them. */}}
{{- define "histoaudit.tls.volume" -}}
name: tls
secret:
  secretName: {{ include "histoaudit.tls.secret" . | quote }}
  defaultMode: 288 {{- /* 0440 */}}
  items:
    {{- range list "ca.crt" "tls.crt" "tls.key" }}
    - {key: {{ . }}, path: {{ . }}}
    {{- end }}
{{- end }}
