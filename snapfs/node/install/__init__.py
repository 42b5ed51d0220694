"""What the Helm chart's pod does: install snapfs on its node, run `snapfs node`, and remove it all.

docs/kubernetes-install.md lists what this changes on a node.
"""
