{{/* What every pod's spec starts with. A part may have `user`, `account`, `gpus`, and `values` that place it. */}}
{{- define "histoaudit.pod" -}}
{{- $values := .values | default dict }}
{{- $gpu := gt (int .gpus) 0 | ternary .root.Values.gpu dict -}}
serviceAccountName: {{ .account | default (include "histoaudit.fullname" .root) }}
automountServiceAccountToken: false
enableServiceLinks: false {{- /* their variables would begin with HISTOAUDIT_ */}}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ .user | default 10001 }}
  runAsGroup: {{ .user | default 10001 }}
  fsGroup: {{ .user | default 10001 }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $gpu.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- with merge dict ($values.nodeSelector | default dict) ($gpu.nodeSelector | default dict) }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with concat ($values.tolerations | default list) ($gpu.tolerations | default list) }}
tolerations: {{ toJson . }}
{{- end }}
{{- with $values.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- end }}

{{/* What every container has. A part may have `image`, `gpus` and `resources`; by default, those of a small job. */}}
{{- define "histoaudit.container" -}}
{{- $small := dict "requests" (dict "cpu" "100m" "memory" "128Mi") "limits" (dict "cpu" 1 "memory" "512Mi") }}
{{- $resources := deepCopy (.resources | default $small) }}
{{- if gt (int .gpus) 0 }}{{ $_ := set $resources.limits .root.Values.gpu.resource .gpus }}{{ end -}}
image: {{ .image | default (include "histoaudit.image" .) | quote }}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
resources: {{ toJson $resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The probes of a server that answers HTTP or a command. A part has `ready` and `alive`, each a probe's handler. */}}
{{- define "histoaudit.probes" -}}
startupProbe: { {{- .alive }}, periodSeconds: 5, timeoutSeconds: 15, failureThreshold: 120}
readinessProbe: { {{- .ready }}, periodSeconds: 15, timeoutSeconds: 15, failureThreshold: 2}
livenessProbe: { {{- .alive }}, periodSeconds: 30, timeoutSeconds: 15, failureThreshold: 6}
{{- end }}

{{- define "histoaudit.claimTemplate" -}}
metadata: {name: data}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ quote .size }}}
  {{- with .className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
