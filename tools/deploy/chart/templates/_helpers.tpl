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

{{/*
The Secrets that the pod mounts, each at /etc/snapfs-NAME. Here and below, the parentheses allow for
`helm upgrade --reuse-values` from a chart that had no `encryption` and no `signing`.
*/}}
{{- define "snapfs.secrets" -}}
{{- if not .Values.remove }}
{{- with .Values.credentials.secret }}
secret: {{ quote . }}
{{- end }}
{{- with (.Values.encryption).secret }}
key: {{ quote . }}
{{- end }}
{{- with (.Values.signing).secret }}
signing-key: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Refuse values that would expose a key, or leave one unused. No message repeats a value. */}}
{{- define "snapfs.checkKeys" -}}
{{- range $name, $value := .Values }}
{{- if regexMatch "snapfs-key-[0-9a-f]{16}-[0-9a-f]{64}|PRIVATE KEY-----" (toJson $value) }}
{{- fail (printf "The value %s holds a key. Put the key in a Secret, and give that Secret's name in encryption.secret or signing.secret." $name) }}
{{- end }}
{{- end }}
{{- $encryption := .Values.encryption | default dict }}
{{- $signing := .Values.signing | default dict }}
{{- if and $encryption.secret $encryption.command }}
{{- fail "Set only one of encryption.secret and encryption.command." }}
{{- end }}
{{- range $name, $value := dict "encryption" $encryption.secret "signing" $signing.secret }}
{{- if and $value (not (regexMatch "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$" $value)) }}
{{- fail (printf "%s.secret must be the name of a Secret in the chart's namespace." $name) }}
{{- end }}
{{- end }}
{{- $signers := $signing.allowedSigners }}
{{- if and (or $signers (kindIs "string" $signers)) (not (regexMatch "(?m)^[ \t]*[^#\\s].*[ \t]ssh-ed25519[ \t]+AAAA" (toString $signers))) }}
{{- fail "signing.allowedSigners needs a line such as `NAME ssh-ed25519 AAAA...`. Give it a file's text with --set-file, or set it to false to check no signatures." }}
{{- end }}
{{- /* A setting or a variable of the same meaning would silently replace these values. */}}
{{- $key := or $encryption.secret $encryption.command }}
{{- $taken := dict "key_file" $key "key_command" $key "signing_key" $signing.secret "allowed_signers" $signers }}
{{- $_ := set $taken "config" (or $key $signing.secret $signers) }}
{{- range $name, $_ := .Values.settings }}
{{- if get $taken ($name | trim | lower | replace "-" "_") }}
{{- fail (printf "Remove settings.%s, which would replace a value of encryption or signing." $name) }}
{{- end }}
{{- end }}
{{- range $name, $_ := .Values.env }}
{{- if and (hasPrefix "SNAPFS_" $name) (get $taken ($name | trimPrefix "SNAPFS_" | lower)) }}
{{- fail (printf "Remove env.%s, which would replace a value of encryption or signing." $name) }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the installer reads: see snapfs/node/install/values.py. */}}
{{- define "snapfs.values" -}}
{{- include "snapfs.checkKeys" . }}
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
{{- $mounted := dict }}
{{- range $name, $_ := include "snapfs.secrets" . | fromYaml }}
{{- $_ := set $mounted $name (printf "/etc/snapfs-%s" $name) }}
{{- end }}
{{- toPrettyJson (dict
  "settings" $settings
  "env" $env
  "root" .Values.paths.root
  "state" .Values.paths.state
  "socket" .Values.paths.socket
  "cache" .Values.cache.folder
  "metrics" (ternary $metrics "" .Values.metrics.enabled)
  "secret" (get $mounted "secret")
  "keySecret" (get $mounted "key")
  "keyCommand" ((.Values.encryption).command | default "")
  "signingSecret" (get $mounted "signing-key")
  "allowedSigners" ((.Values.signing).allowedSigners | default "")
  "containerd" .Values.containerd
  "remove" .Values.remove
) }}
{{- end }}
