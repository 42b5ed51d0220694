# Mounts the whole store on every node, at /mnt/snapfs/store/NAME/TAG/. Set the image and the store,
# and put an AWS credentials file with the profile [snapfs] in a secret:
#
#   kubectl create secret generic snapfs --from-file=credentials
#
# Where a role gives access instead, remove SNAPFS_AWS_PROFILE. For an encrypted store, add
# --from-file=key, and to check signatures, --from-file=allowed_signers. Then uncomment the variable
# of each below. Don't give this pod an fsGroup: snapfs refuses a key that a group can read.
#
# A pod then reads snapshots with:
#
#   volumes:      [{name: snapfs, hostPath: {path: /mnt/snapfs}}]
#   volumeMounts: [{name: snapfs, mountPath: /snapfs, mountPropagation: HostToContainer}]
#
# Pods mount the parent of the mount point, so that they see the new mount after this pod restarts.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: snapfs
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: snapfs}
  template:
    metadata:
      labels: {app.kubernetes.io/name: snapfs}
    spec:
      priorityClassName: system-node-critical
      initContainers:
        - name: mountpoint
          image: snapfs:0.1.0
          # A dead mount from an earlier pod makes mkdir fail. `snapfs mount` clears it.
          command: [sh, -c, "mkdir -p /mnt/snapfs/store || true"]
          volumeMounts:
            - {name: mounts, mountPath: /mnt/snapfs}
      containers:
        - name: snapfs
          image: snapfs:0.1.0
          args: [mount, /mnt/snapfs/store, --allow-other]
          env:
            - {name: SNAPFS_STORE, value: "s3://BUCKET/PREFIX"}
            - {name: SNAPFS_AWS_PROFILE, value: snapfs}
            - {name: AWS_SHARED_CREDENTIALS_FILE, value: /run/secrets/snapfs/credentials}
            # - {name: SNAPFS_KEY_FILE, value: /run/secrets/snapfs/key}
            # - {name: SNAPFS_ALLOWED_SIGNERS, value: /run/secrets/snapfs/allowed_signers}
            - {name: SNAPFS_CACHE_SIZE, value: 50G}
            - {name: SNAPFS_LOG_FORMAT, value: json}
            - {name: SNAPFS_METRICS, value: "0.0.0.0:9750"}
          ports:
            - {name: metrics, containerPort: 9750}
          securityContext:
            privileged: true # Kubernetes requires this for Bidirectional mount propagation.
          readinessProbe:
            exec:
              # statfs always reaches the FUSE server, and never makes a request to the store.
              command: [sh, -c, "stat -f -c %T /mnt/snapfs/store | grep -q fuse"]
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          volumeMounts:
            - {name: mounts, mountPath: /mnt/snapfs, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /var/cache/snapfs}
            - {name: credentials, mountPath: /run/secrets/snapfs, readOnly: true}
      volumes:
        - name: credentials
          secret: {secretName: snapfs, optional: true, defaultMode: 0400}
        - name: mounts
          hostPath: {path: /mnt/snapfs, type: DirectoryOrCreate}
        - name: cache
          hostPath: {path: /var/cache/snapfs, type: DirectoryOrCreate}
