{{- /*
Helm can sign only a subject's CN, and a role is its OU. So a Job fills an empty secret, which is all that it may touch.
It is no hook: an install need not wait for it, and the pods do.
*/}}
{{- define "histoaudit.certificate.pod" -}}
{{- $part := dict "root" . "name" "certificate" -}}
metadata:
  labels:
    {{- include "histoaudit.selector" $part | nindent 4 }}
spec:
  {{- include "histoaudit.pod" (dict "root" . "account" (include "histoaudit.name" $part)) | nindent 2 }}
  restartPolicy: OnFailure
  containers:
    - name: certificate
      {{- include "histoaudit.container" (dict "root" . "name" "gateway") | nindent 6 }}
      command: [histoaudit, certificates, secret, {{ include "histoaudit.tls.secret" . }}]
      args:
        - --authority=/authority
        - --account=/account
        - --days=730
        {{- range include "histoaudit.tls.hosts" . | splitList " " }}
        - {{ print "--host=" . | quote }}
        {{- end }}
      env:
        {{- include "histoaudit.env.process" . | nindent 8 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: authority, mountPath: /authority, readOnly: true}
        - {name: account, mountPath: /account, readOnly: true}
  volumes:
    - {name: tmp, emptyDir: {medium: Memory}}
    - name: authority
      secret: {secretName: {{ include "histoaudit.tls.authority" . | quote }}, defaultMode: 288}
    - name: account
      projected:
        sources:
          - serviceAccountToken: {path: token, expirationSeconds: 600}
          - configMap: {name: kube-root-ca.crt}
          - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{- end }}

{{- if not .Values.tls.existingSecret }}
{{- $part := dict "root" . "name" "certificate" }}
{{- $name := include "histoaudit.name" $part }}
{{- $secret := include "histoaudit.tls.secret" . }}
{{- $pod := include "histoaudit.certificate.pod" . }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "histoaudit.metadata" (merge (dict "fullname" $secret) $part) | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $secret }}], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job cannot be changed, so its name follows its pod. */}}
  {{- include "histoaudit.metadata" (merge (dict "fullname" (printf "%s-%s" $name (sha256sum $pod | trunc 8))) $part) | nindent 2 }}
spec:
  template:
    {{- $pod | nindent 4 }}
{{- end }}
