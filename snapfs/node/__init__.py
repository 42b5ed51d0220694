"""What runs on a Kubernetes node: the runc wrapper, and the service that gives pods lazy images.

Each of the two is useful without the other. docs/kubernetes.md describes both.
"""
