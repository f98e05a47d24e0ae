{{- $part := dict "root" . "name" "postgresql" }}
{{- if include "histoaudit.isBundled" $part }}
{{- $values := .Values.postgresql.bundled }}
{{- $port := include "histoaudit.port" $part }}
{{- $container := include "histoaudit.container" (merge (pick $values "image" "resources") $part) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
spec:
  serviceName: {{ include "histoaudit.name" $part }}
  selector:
    matchLabels:
      {{- include "histoaudit.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "histoaudit.selector" $part | nindent 8 }}
    spec:
      {{- /* initdb needs a user that the image knows. */}}
      {{- include "histoaudit.pod" (dict "root" . "values" $values "user" 999) | nindent 6 }}
      initContainers:
        - name: initdb
          {{- $container | nindent 10 }}
          command: [sh, -ec]
          args:
            - |
              if [ ! -d /data/postgresql ]; then
                rm -rf /data/unfinished
                printenv PASSWORD > /tmp/password
                initdb --pgdata=/data/unfinished --username=prefect --pwfile=/tmp/password \
                  --auth-local=trust --auth-host=scram-sha-256 --encoding=UTF8 --no-locale
                rm /tmp/password
                echo "host all all all scram-sha-256" >> /data/unfinished/pg_hba.conf
                mv /data/unfinished /data/postgresql
              fi
              chmod 0700 /data/postgresql
          env:
            - name: PASSWORD
              valueFrom: {{ include "histoaudit.credential" (dict "root" . "key" "postgresql-password") }}
          volumeMounts: &mounts
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /data}
      containers:
        - name: postgresql
          {{- $container | nindent 10 }}
          command: [postgres, -D, /data/postgresql, -h, 0.0.0.0, -k, /tmp]
          ports:
            - {name: postgresql, containerPort: {{ $port }}}
          env:
            - {name: PGPORT, value: {{ quote $port }}}
            - {name: PGHOST, value: /tmp}
            - {name: PGUSER, value: prefect}
            - {name: PGDATABASE, value: postgres}
          {{- $probe := "exec: {command: [pg_isready]}" }}
          {{- include "histoaudit.probes" (dict "ready" $probe "alive" $probe) | nindent 10 }}
          volumeMounts: *mounts
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - {{- include "histoaudit.claimTemplate" $values.storage | nindent 6 }}
{{- end }}
