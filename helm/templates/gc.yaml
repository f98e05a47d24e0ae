{{- if .Values.gc.schedule }}
{{- $part := dict "root" . "name" "gc" }}
{{- $stated := list (include "histoaudit.env.process" .) (include "histoaudit.env.store" .) | join "\n" }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
spec:
  schedule: {{ quote .Values.gc.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels:
            {{- include "histoaudit.selector" $part | nindent 12 }}
        spec:
          {{- include "histoaudit.pod" $part | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: gc
              {{- include "histoaudit.container" (dict "root" . "name" "gateway" "resources" .Values.gc.resources) | nindent 14 }}
              command: [sh, -c]
              args:
                - for tenant; do HISTOAUDIT_TENANT=$tenant histoaudit gc || failed=1; done; exit ${failed:-0}
                - gc
                {{- toYaml .Values.gc.tenants | nindent 16 }}
              env:
                {{- include "histoaudit.env.merged" (list $stated .Values.env) | nindent 16 }}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: tmp, emptyDir: {}}
{{- end }}
