{{- range $name := include "histoaudit.served" . | splitList " " }}
{{- $part := dict "root" $ "name" $name }}
{{- $values := get $.Values $name }}
{{- $torchserve := and (eq $name "inference") $.Values.torchserve.models }}
{{- $gpus := add (int $values.gpus) (and $torchserve $.Values.torchserve.gpus | int) }}
{{- $readsArchive := has $name (list "tiling" "gateway" "worker") }}
{{- $readOnly := dict }}
{{- if and $readsArchive $.Values.archive.volume }}{{ $_ := set $readOnly "archive" $.Values.archive.volume }}{{ end }}
{{- if and (eq $name "worker") $.Values.weights.volume }}{{ $_ := set $readOnly "weights" $.Values.weights.volume }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "histoaudit.metadata" $part | nindent 2 }}
spec:
  {{- if not $values.autoscaling }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    {{- /* A cluster may have no GPU to spare for a new pod until an old one has gone. */}}
    rollingUpdate: {maxSurge: {{ $gpus | empty | ternary 1 0 }}, maxUnavailable: {{ $gpus | empty | ternary 0 1 }}}
  selector:
    matchLabels:
      {{- include "histoaudit.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "histoaudit.selector" $part | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "histoaudit.pod" (dict "root" $ "values" $values "gpus" $gpus) | nindent 6 }}
      terminationGracePeriodSeconds: 45 {{- /* the pause, 20 s to drain, and a worker's return of what is left */}}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "histoaudit.selector" $part | nindent 14 }}
      {{- if $torchserve }}
      initContainers:
        {{- include "histoaudit.torchserve.initContainers" $ | nindent 8 }}
      {{- end }}
      containers:
        - name: {{ $name }}
          {{- include "histoaudit.container" (merge (pick $values "gpus" "resources") $part) | nindent 10 }}
          command: [histoaudit, serve, {{ $name }}, --listen, "0.0.0.0:{{ include "histoaudit.port" $part }}"]
          ports:
            - {name: grpc, containerPort: {{ include "histoaudit.port" $part }}}
            - {name: metrics, containerPort: 9090}
          env:
            {{- $stated := include "histoaudit.env.served" (dict "root" $ "name" $name "readsArchive" $readsArchive "torchserve" $torchserve) }}
            {{- include "histoaudit.env.merged" (list $stated $.Values.env $values.env) | nindent 12 }}
          {{- /* The kubelet's own gRPC probe has no certificate, and cannot reach loopback. */}}
          {{- $probes := dict "ready" "exec: {command: [histoaudit, health]}" "alive" "exec: {command: [histoaudit, health, --liveness]}" }}
          {{- include "histoaudit.probes" $probes | nindent 10 }}
          lifecycle:
            preStop: {sleep: {seconds: 5}} {{- /* until callers have heard that the pod is leaving */}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- range $folder, $_ := $readOnly }}
            - {name: {{ $folder }}, mountPath: /{{ $folder }}, readOnly: true}
            {{- end }}
            {{- if $torchserve }}
            - {name: torchserve, mountPath: /torchserve}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {{- include "histoaudit.tls.volume" $ | nindent 10 }}
        {{- range $folder, $source := $readOnly }}
        {{- /* The kubelet would give a writable claim's files to the pod's group. */}}
        {{- $claim := hasKey $source "persistentVolumeClaim" | ternary (dict "persistentVolumeClaim" (dict "readOnly" true)) dict }}
        - {{ merge (dict "name" $folder) $claim (deepCopy $source) | toJson }}
        {{- end }}
        {{- if $torchserve }}
        - {name: torchserve, emptyDir: {}}
        {{- end }}
{{- end }}
