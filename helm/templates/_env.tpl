{{/* Only /tmp is writable. */}}
{{- define "histoaudit.env.process" -}}
- {name: HOME, value: /tmp}
- {name: TMPDIR, value: /tmp}
- {name: NUMBA_CACHE_DIR, value: /tmp/numba}
- {name: MPLCONFIGDIR, value: /tmp/matplotlib}
- {name: HF_HOME, value: /tmp/huggingface}
- {name: PREFECT_HOME, value: /tmp/prefect}
- {name: DO_NOT_TRACK, value: "1"}
{{- /* Libraries count the node's cores, not the container's. */}}
{{- range list "HISTOAUDIT_THREADS" "OMP_NUM_THREADS" "OPENBLAS_NUM_THREADS" }}
- name: {{ . }}
  valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: "1"}}
{{- end }}
{{- end }}

{{/* A `valueFrom` for one key, such as s3-access-key, whose first word is its section of the values. */}}
{{- define "histoaudit.credential" -}}
{{- $section := get .root.Values (splitList "-" .key | first) }}
{{- $generated := include "histoaudit.name" (dict "root" .root "name" "credentials") -}}
{secretKeyRef: {name: {{ $section.existingSecret | default $generated | quote }}, key: {{ .key }}}}
{{- end }}

{{- define "histoaudit.env.store" -}}
{{- $s3 := .Values.s3 }}
{{- $bundled := printf "http://%s" (include "histoaudit.address" (dict "root" . "name" "s3")) -}}
- {name: HISTOAUDIT_STORE, value: {{ printf "s3://%s/%s" $s3.bucket $s3.prefix | trimSuffix "/" | quote }}}
- {name: HISTOAUDIT_S3_ENDPOINT, value: {{ $s3.endpoint | default $bundled | quote }}}
- {name: HISTOAUDIT_S3_REGION, value: {{ quote $s3.region }}}
- name: HISTOAUDIT_S3_ACCESS_KEY
  valueFrom: {{ include "histoaudit.credential" (dict "root" . "key" "s3-access-key") }}
- name: HISTOAUDIT_S3_SECRET_KEY
  valueFrom: {{ include "histoaudit.credential" (dict "root" . "key" "s3-secret-key") }}
{{- end }}

{{- define "histoaudit.env.prefect" -}}
{{- $bundled := printf "http://%s/api" (include "histoaudit.address" (dict "root" . "name" "prefect")) -}}
- {name: PREFECT_API_URL, value: {{ .Values.prefect.apiUrl | default $bundled | quote }}}
- name: PREFECT_API_AUTH_STRING
  valueFrom: {{ include "histoaudit.credential" (dict "root" . "key" "prefect-auth") }}
{{- end }}

{{- define "histoaudit.env.worker" -}}
{{- range include "histoaudit.services" . | splitList " " -}}
- name: HISTOAUDIT_{{ upper . }}_ADDRESS
  value: {{ include "histoaudit.address" (dict "root" $ "name" .) }}
{{ end -}}
{{- if .Values.weights.volume -}}
- {name: HF_HUB_CACHE, value: /weights/huggingface/hub}
- {name: HF_HUB_OFFLINE, value: "1"}
- {name: TORCH_HOME, value: /weights/torch}
{{- else -}}
- {name: TORCH_HOME, value: /tmp/torch}
{{- end }}
{{- end }}

{{/* For `histoaudit serve`. A part also has `readsArchive` and `torchserve`. */}}
{{- define "histoaudit.env.served" -}}
{{- $values := get .root.Values .name }}
{{- $archive := .root.Values.archive }}
{{ include "histoaudit.env.process" .root }}
{{ include "histoaudit.env.store" .root }}
- {name: HISTOAUDIT_TLS_DIR, value: /tls}
- {name: HISTOAUDIT_HEALTH_LISTEN, value: "127.0.0.1:50050"}
- {name: HISTOAUDIT_METRICS_LISTEN, value: "0.0.0.0:9090"}
- {name: HISTOAUDIT_PARALLEL_CALLS, value: "{{ $values.parallelCalls }}"}
{{- /* Never `auto`: a pod that has lost its GPU must say so, and not crawl on. */}}
- {name: HISTOAUDIT_DEVICE, value: {{ $values.gpus | empty | ternary "cpu" "cuda" }}}
{{- if has .name (list "gateway" "worker") }}
{{ include "histoaudit.env.prefect" .root }}
{{- end }}
{{- if eq .name "worker" }}
{{ include "histoaudit.env.worker" .root }}
{{- end }}
{{- if and .readsArchive (or $archive.url $archive.volume) }}
- {name: HISTOAUDIT_ARCHIVE, value: {{ $archive.url | default "/archive" | quote }}}
{{- end }}
{{- if .torchserve }}
- {name: HISTOAUDIT_TORCHSERVE, value: /torchserve}
{{- end }}
{{- end }}

{{/* Takes the chart's variables as text, and then lists that override them: the API server refuses a name twice. */}}
{{- define "histoaudit.env.merged" -}}
{{- $all := first . | fromYamlArray }}
{{- range rest . | compact }}{{ $all = concat $all . }}{{ end }}
{{- $last := dict }}
{{- $names := list }}
{{- range $all }}{{ $_ := set $last .name . }}{{ $names = append $names .name }}{{ end }}
{{- $merged := list }}
{{- range uniq $names }}{{ $merged = append $merged (get $last .) }}{{ end }}
{{- toYaml $merged }}
{{- end }}
