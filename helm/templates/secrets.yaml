{{- /* Made once: an upgrade finds them in the cluster, and they outlast an uninstall as the volumes do. */}}
{{- $authority := genPrivateKey "ecdsa" | genCAWithKey (printf "histoaudit authority %s" (randAlphaNum 8)) 3650 }}
{{- $fresh := dict "credentials" (dict
  "s3-access-key" (randAlphaNum 20)
  "s3-secret-key" (randAlphaNum 40)
  "prefect-auth" (print "histoaudit:" (randAlphaNum 40))
  "postgresql-password" (randAlphaNum 40)
) }}
{{- if not (or .Values.tls.existingSecret .Values.tls.authoritySecret) }}
{{- $_ := set $fresh "authority" (dict "ca.crt" $authority.Cert "ca.key" $authority.Key) }}
{{- end }}
{{- range $name, $keys := $fresh }}
{{- $part := dict "root" $ "name" $name }}
{{- $kept := (lookup "v1" "Secret" $.Release.Namespace (include "histoaudit.name" $part)).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
data:
  {{- range $key, $value := $keys }}
  {{ $key }}: {{ get $kept $key | default (b64enc $value) | quote }}
  {{- end }}
{{- end }}
