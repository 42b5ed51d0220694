apiVersion: v2
name: snapfs
description: Start pods from snapshots, without pulling their images.
type: application
version: 0.1.0
appVersion: "0.1.0"
