{{- $part := dict "root" . "name" "prefect" }}
{{- if include "histoaudit.isBundled" $part }}
{{- $values := .Values.prefect.bundled }}
{{- $port := include "histoaudit.port" $part }}
{{- $database := .Values.postgresql }}
{{- if not $database.host }}
{{- $bundled := dict "root" . "name" "postgresql" }}
{{- $database = dict "host" (include "histoaudit.name" $bundled) "port" (include "histoaudit.port" $bundled) "user" "prefect" "database" "postgres" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} {{- /* it migrates its database on starting, and two servers would need Redis */}}
  selector:
    matchLabels:
      {{- include "histoaudit.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "histoaudit.selector" $part | nindent 8 }}
    spec:
      {{- include "histoaudit.pod" (dict "root" . "values" $values) | nindent 6 }}
      containers:
        - name: prefect
          {{- include "histoaudit.container" (merge (pick $values "resources") $part) | nindent 10 }}
          command: [prefect, server, start, --host, 0.0.0.0, --port, {{ quote $port }}, --analytics-off]
          ports:
            - {name: prefect, containerPort: {{ $port }}}
          env:
            {{- include "histoaudit.env.process" . | nindent 12 }}
            - {name: PREFECT_UI_STATIC_DIRECTORY, value: /tmp/ui}
            - {name: PREFECT_UI_API_URL, value: /api}
            - {name: PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT, value: "false"}
            - name: PREFECT_SERVER_API_AUTH_STRING
              valueFrom: {{ include "histoaudit.credential" (dict "root" . "key" "prefect-auth") }}
            - {name: PREFECT_SERVER_DATABASE_DRIVER, value: postgresql+asyncpg}
            - {name: PREFECT_SERVER_DATABASE_HOST, value: {{ quote $database.host }}}
            - {name: PREFECT_SERVER_DATABASE_PORT, value: {{ quote $database.port }}}
            - {name: PREFECT_SERVER_DATABASE_NAME, value: {{ quote $database.database }}}
            - {name: PREFECT_SERVER_DATABASE_USER, value: {{ quote $database.user }}}
            - name: PREFECT_SERVER_DATABASE_PASSWORD
              valueFrom: {{ include "histoaudit.credential" (dict "root" . "key" "postgresql-password") }}
            {{- with $values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- $probes := dict "ready" "httpGet: {path: /api/ready, port: prefect}" "alive" "httpGet: {path: /api/health, port: prefect}" }}
          {{- include "histoaudit.probes" $probes | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
{{- end }}
