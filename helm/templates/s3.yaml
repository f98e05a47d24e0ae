{{- $part := dict "root" . "name" "s3" }}
{{- if include "histoaudit.isBundled" $part }}
{{- $values := .Values.s3.bundled }}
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
      {{- include "histoaudit.pod" (dict "root" . "values" $values) | nindent 6 }}
      initContainers:
        - name: bucket {{- /* on one drive, a bucket is a folder */}}
          {{- $container | nindent 10 }}
          command: [mkdir, -p, /data/minio/{{ .Values.s3.bucket }}]
          volumeMounts:
            - {name: data, mountPath: /data}
      containers:
        - name: minio
          {{- $container | nindent 10 }}
          command: [minio, server, /data/minio, --address, "0.0.0.0:{{ $port }}", --quiet]
          ports:
            - {name: s3, containerPort: {{ $port }}}
          env:
            - {name: HOME, value: /tmp}
            - {name: MINIO_UPDATE, value: "off"}
            - {name: MINIO_BROWSER, value: "off"}
            - {name: MINIO_CALLHOME_ENABLE, value: "off"}
            - name: MINIO_ROOT_USER
              valueFrom: {{ include "histoaudit.credential" (dict "root" . "key" "s3-access-key") }}
            - name: MINIO_ROOT_PASSWORD
              valueFrom: {{ include "histoaudit.credential" (dict "root" . "key" "s3-secret-key") }}
          {{- $probes := dict "ready" "httpGet: {path: /minio/health/cluster, port: s3}" "alive" "httpGet: {path: /minio/health/live, port: s3}" }}
          {{- include "histoaudit.probes" $probes | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /data}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - {{- include "histoaudit.claimTemplate" $values.storage | nindent 6 }}
{{- end }}
