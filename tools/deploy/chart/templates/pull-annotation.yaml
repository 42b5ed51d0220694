{{- $api := include "snapfs.mutatingApi" . }}
{{- if and $api (not .Values.remove) }}
# containerd pulls with a handler's own snapshotter only if this annotation names the handler.
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: snapfs-pull
  labels: {{- include "snapfs.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore # Without the annotation, the image is pulled as usual.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: runs-under-snapfs
      expression: object.spec.?runtimeClassName.orValue("") == "snapfs"
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          Object{metadata: Object.metadata{
            annotations: {"io.containerd.cri.runtime-handler": "snapfs"}
          }}
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: snapfs-pull
  labels: {{- include "snapfs.labels" . | nindent 4 }}
spec:
  policyName: snapfs-pull
{{- end }}
