"""Kubernetes nodes for tests and benchmarks: real containerd, in namespaces of its own.

    with Node(folder) as node, Containerd(node) as containerd:
        image = containerd.load(images.shell(folder / "image"), "example.test/shell:1")
        with containerd.cri.pod("web") as pod:
            container = pod.run(image, ["sleep", "infinity"])
            print(container.exec("id").stdout)

`node` and `keeper` make the namespaces, `containerd` runs the daemon, `cri` and `pods` call it as
kubelet does, and `images` builds what the pods run. `kubernetes` adds a real cluster, in which
`lifecycle` takes the chart (`release`) and a workload (`deployment`) through their whole life.
"""
