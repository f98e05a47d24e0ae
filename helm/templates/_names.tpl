{{/*
Helpers take the chart's context, or a "part": (dict "root" $ "name" "tiling").
*/}}

{{- define "histoaudit.services" -}}
tiling training inference attribution segmentation statistics
{{- end }}

{{/* All that `histoaudit serve` runs. */}}
{{- define "histoaudit.served" -}}
{{ include "histoaudit.services" . }} gateway worker
{{- end }}

{{/* Short enough for the longest suffix, within the 52 characters of a StatefulSet's or a CronJob's name. */}}
{{- define "histoaudit.fullname" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) }}
{{- if gt (len $name) 39 }}
{{- printf "%s-%s" (trunc 32 $name) (sha256sum $name | trunc 6) }}
{{- else }}
{{- $name }}
{{- end }}
{{- end }}

{{- define "histoaudit.name" -}}
{{ include "histoaudit.fullname" .root }}-{{ .name }}
{{- end }}

{{- define "histoaudit.releaseLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "histoaudit.selector" -}}
{{ include "histoaudit.releaseLabels" .root }}
app.kubernetes.io/component: {{ .name }}
{{- end }}

{{/* A part's `fullname`, if it has one, replaces the usual name. */}}
{{- define "histoaudit.metadata" -}}
name: {{ .fullname | default (include "histoaudit.name" .) }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "histoaudit.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  helm.sh/chart: {{ .root.Chart.Name }}-{{ .root.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "histoaudit.image" -}}
{{- $image := .root.Values.image }}
{{- with $image.registry }}{{ . }}/{{ end }}histoaudit-{{ .name }}:{{ $image.tag | default .root.Chart.AppVersion }}
{{- end }}

{{/* Each port that a part is called on. */}}
{{- define "histoaudit.port" -}}
{{ get (dict "s3" 9000 "prefect" 4200 "postgresql" 5432) .name | default 50051 }}
{{- end }}

{{- define "histoaudit.address" -}}
{{ include "histoaudit.name" . }}:{{ include "histoaudit.port" . }}
{{- end }}

{{/* Those of s3, prefect and postgresql that this release runs itself. */}}
{{- define "histoaudit.bundled" -}}
{{- $external := dict "s3" .Values.s3.endpoint "prefect" .Values.prefect.apiUrl }}
{{- $_ := set $external "postgresql" (or .Values.prefect.apiUrl .Values.postgresql.host) }}
{{- $bundled := list }}
{{- range $name, $where := $external }}{{ if not $where }}{{ $bundled = append $bundled $name }}{{ end }}{{ end }}
{{- join " " $bundled }}
{{- end }}

{{- define "histoaudit.isBundled" -}}
{{- if include "histoaudit.bundled" .root | splitList " " | has .name }}true{{ end }}
{{- end }}
