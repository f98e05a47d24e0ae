{{- /* It has no role, and its token is never mounted. */ -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "histoaudit.metadata" (dict "root" . "name" "account" "fullname" (include "histoaudit.fullname" .)) | nindent 2 }}
automountServiceAccountToken: false
