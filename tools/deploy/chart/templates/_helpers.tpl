{{/* A cluster has one RuntimeClass and a node has one handler, so all names are fixed. */}}
{{- define "snapfs.labels" -}}
app.kubernetes.io/name: snapfs-node
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The newest version of the MutatingAdmissionPolicy API that the cluster serves, if any. */}}
{{- define "snapfs.mutatingApi" -}}
{{- $found := "" }}
{{- range list "v1alpha1" "v1beta1" "v1" }}
{{- $api := printf "admissionregistration.k8s.io/%s" . }}
{{- if $.Capabilities.APIVersions.Has (printf "%s/MutatingAdmissionPolicy" $api) }}
{{- $found = $api }}
{{- end }}
{{- end }}
{{- $found }}
{{- end }}

{{/* What the installer reads: see snapfs/node/install/values.py. */}}
{{- define "snapfs.values" -}}
{{- $store := required "Set store.url, such as s3://bucket/prefix." .Values.store.url }}
{{- range list "store" "cache" "cache_size" "state" }}
{{- if hasKey $.Values.settings . }}
{{- fail (printf "Remove settings.%s. The values store.url, cache.folder, cache.size and paths.state set those." .) }}
{{- end }}
{{- end }}
{{- $settings := merge (dict "store" $store "cache_size" .Values.cache.size) .Values.settings }}
{{- $env := dict }}
{{- with .Values.store.region }}{{ $_ := set $env "AWS_REGION" . }}{{ end }}
{{- with .Values.store.endpoint }}{{ $_ := set $env "AWS_ENDPOINT_URL" . }}{{ end }}
{{- range $name, $value := .Values.env }}
{{- if has (upper $name) (list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" "AWS_SESSION_TOKEN") }}
{{- fail (printf "Move env.%s to the Secret of credentials.secret. Whoever can list pods can read env." $name) }}
{{- end }}
{{- $_ := set $env $name (ternary $value (toJson $value) (kindIs "string" $value)) }}
{{- end }}
{{- $metrics := printf "%s:%d" .Values.metrics.address (int .Values.metrics.port) }}
{{- toPrettyJson (dict
  "settings" $settings
  "env" $env
  "root" .Values.paths.root
  "state" .Values.paths.state
  "socket" .Values.paths.socket
  "cache" .Values.cache.folder
  "metrics" (ternary $metrics "" .Values.metrics.enabled)
  "secret" (ternary "" "/etc/snapfs-secret" (or .Values.remove (empty .Values.credentials.secret)))
  "containerd" .Values.containerd
  "remove" .Values.remove
) }}
{{- end }}
