{{- if not .Values.remove }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: snapfs
  labels: {{- include "snapfs.labels" . | nindent 4 }}
handler: snapfs
scheduling:
  nodeSelector: {{ toJson .Values.nodeSelector }}
{{- end }}
