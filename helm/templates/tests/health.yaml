{{- /* Over mutual TLS, by the names that callers use. The worker is ready only if it reaches all that it needs. */}}
{{- $part := dict "root" . "name" "test" }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "histoaudit.pod" $part | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "histoaudit.container" (dict "root" . "name" "gateway") | nindent 6 }}
      command: [sh, -ec, 'for address; do echo "$address"; histoaudit health "$address"; done', test]
      args:
        {{- range include "histoaudit.served" . | splitList " " }}
        - {{ include "histoaudit.address" (dict "root" $ "name" .) }}
        {{- end }}
      env:
        - {name: HISTOAUDIT_TLS_DIR, value: /tls}
      volumeMounts:
        - {name: tls, mountPath: /tls, readOnly: true}
  volumes:
    - {{- include "histoaudit.tls.volume" . | nindent 6 }}
