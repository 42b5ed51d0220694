{{- $secrets := include "snapfs.secrets" . | fromYaml }}
{{- $values := include "snapfs.values" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: snapfs
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "snapfs.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: snapfs-node}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A node that waits for its pods to leave must not hold up the removal from the others.
      maxUnavailable: {{ ternary "100%" 1 .Values.remove }}
  template:
    metadata:
      labels: {{- include "snapfs.labels" . | nindent 8 }}
      annotations:
        # The values are a part of the pod, so that a rollout changes them one node at a time.
        snapfs.io/values: {{ toJson $values }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false # It never calls the Kubernetes API.
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # The pod works in the node's own namespaces, where the processes that outlive it belong.
      hostPID: true
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      # This covers a restart of containerd, and another one that undoes it.
      terminationGracePeriodSeconds: {{ add 30 (mul 2 .Values.containerd.restartSeconds) }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: snapfs
          {{- $repository := required "Set image.repository to where you pushed snapfs's image." .Values.image.repository }}
          {{- $tag := .Values.image.tag | default .Chart.AppVersion }}
          image: {{ printf "%s:%s" $repository (ternary $tag (toJson $tag) (kindIs "string" $tag)) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [tini, -s, --, /opt/snapfs/bin/python3, -m, snapfs.node.install]
          args: [/etc/snapfs-values/values.json, /run/ready]
          {{- if .Values.metrics.enabled }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
          {{- end }}
          securityContext: {privileged: true, runAsUser: 0}
          readinessProbe:
            exec: {command: [test, -e, /run/ready]}
            periodSeconds: 3
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: values, mountPath: /etc/snapfs-values, readOnly: true}
            {{- range $name, $_ := $secrets }}
            - {name: {{ $name }}, mountPath: /etc/snapfs-{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        - name: values
          downwardAPI:
            items:
              - path: values.json
                fieldRef: {fieldPath: "metadata.annotations['snapfs.io/values']"}
        {{- range $name, $secret := $secrets }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 256}
        {{- end }}
