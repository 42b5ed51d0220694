# docs/kubernetes-install.md describes these values.

image:
  repository: "" # Where you pushed the image that tools/deploy/Containerfile builds.
  tag: "" # The chart's appVersion, if this is empty.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

store:
  url: "" # s3://bucket/prefix
  region: ""
  endpoint: "" # For a store other than Amazon's. The nodes themselves must reach it.

credentials:
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, snapfs uses the node's role.
  secret: ""

# For an encrypted store, set one of these. No key ever belongs in the values.
encryption:
  secret: "" # A Secret whose item `key` is a file from `snapfs key new`.
  command: "" # A shell command that prints the key. It runs on the node, as root.

signing:
  secret: "" # A Secret whose item `signing-key` is an OpenSSH Ed25519 key. Nodes sign their refs with it.
  # The text of an allowed signers file. Nodes then use only the refs that its keys have signed.
  # Only `false` turns that off, so that an empty file can't do it by accident.
  allowedSigners: false

cache:
  folder: /var/cache/snapfs
  size: 20G

settings: {} # Any key of docs/settings.md, such as {log_level: info}.
env: {} # Variables for snapfs's processes on the node, such as {https_proxy: "http://proxy:3128"}.

metrics:
  enabled: false
  address: 0.0.0.0 # The pod has the node's network.
  port: 9750

# Which nodes get snapfs. The RuntimeClass keeps its pods on those nodes too.
nodeSelector: {kubernetes.io/os: linux}
# A pod can't start on a node that lacks snapfs, so taints, such as a GPU node's, don't keep it off.
tolerations: [{operator: Exists}]

containerd:
  socket: /run/containerd/containerd.sock
  configure: true # With false, the chart neither edits nor restarts containerd.
  file: "" # The file to edit, if that is not the one that containerd was started with.
  inherit: runc # The handler whose settings, such as SystemdCgroup, snapfs's handler takes over.
  restart: [systemctl, restart, containerd]
  restartSeconds: 120

paths:
  root: /opt/snapfs # Programs and settings. It must not be mounted with noexec.
  state: /var/lib/snapfs # Layers, and dumps while they are uploaded.
  socket: /run/snapfs/snapshotter.sock

priorityClassName: system-node-critical
podAnnotations: {}
resources:
  requests: {cpu: 100m, memory: 256Mi}

remove: false # With true, each pod removes snapfs from its node, and is ready once it has.
