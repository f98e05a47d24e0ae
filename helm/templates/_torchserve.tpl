{{/* TorchServe listens on loopback only, so it is a sidecar of inference, and outlasts that one's last calls. */}}
{{- define "histoaudit.torchserve.initContainers" -}}
{{- $torchserve := .Values.torchserve }}
{{- range $number, $model := $torchserve.models -}}
- name: export-{{ $number }}
  {{- include "histoaudit.container" (dict "root" $ "name" "inference" "resources" $torchserve.resources) | nindent 2 }}
  command: [histoaudit, models, export, {{ quote $model.name }}, --out, /torchserve]
  env:
    {{- $tenant := dict "name" "HISTOAUDIT_TENANT" "value" ($model.tenant | default "local") }}
    {{- $stated := list (include "histoaudit.env.process" $) (include "histoaudit.env.store" $) | join "\n" }}
    {{- include "histoaudit.env.merged" (list $stated $.Values.env (list $tenant)) | nindent 4 }}
  volumeMounts: {{ include "histoaudit.torchserve.mounts" $ }}
{{ end -}}
- name: torchserve
  {{- include "histoaudit.container" (merge (dict "root" . "name" "torchserve") $torchserve) | nindent 2 }}
  restartPolicy: Always
  workingDir: /torchserve
  command: [torchserve, --start, --foreground, --ncs, --ts-config, config.properties]
  env:
    {{- $temp := dict "name" "TEMP" "value" "/tmp" }}
    {{- include "histoaudit.env.merged" (list (include "histoaudit.env.process" .) (list $temp) .Values.env) | nindent 4 }}
  volumeMounts: {{ include "histoaudit.torchserve.mounts" . }}
{{- end }}

{{- define "histoaudit.torchserve.mounts" -}}
[{name: tmp, mountPath: /tmp}, {name: torchserve, mountPath: /torchserve}]
{{- end }}
