"""The Helm chart's resources. `tools/cluster` gives them to a real API server."""

import json
import re
import shutil

import pytest
import yaml

from snapfs.errors import UsageError
from snapfs.node.install import values
from snapfs.version import __version__
from tests.node.chart import REQUIRED, helm, installer_values, render
from tools.nodes.release import DEPLOY

MUTATING = "--api-versions=admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy"

KEY = f"snapfs-key-{'1' * 16}-{'2' * 64}"
SIGNERS = "ci ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43


def read(resources, folder):
    (folder / "values.json").write_text(installer_values(resources))
    return values.read(folder / "values.json")


def test_the_chart_passes_helms_lint():
    done = helm("lint", "--strict", *(f"--set={value}" for value in REQUIRED))
    assert done.returncode == 0, done.stdout


def test_the_pod_has_no_right_in_the_cluster_and_runs_wherever_its_pods_may():
    resources = render("nodeSelector.pool=gpu")
    assert resources.keys() == {"DaemonSet", "RuntimeClass"}
    pod = resources["DaemonSet"]["spec"]["template"]["spec"]
    assert pod["automountServiceAccountToken"] is False
    assert pod["containers"][0]["image"] == f"example.test/snapfs:{__version__}"
    selector = resources["RuntimeClass"]["scheduling"]["nodeSelector"]
    assert pod["nodeSelector"] == selector == {"kubernetes.io/os": "linux", "pool": "gpu"}


def test_the_pull_annotation_is_added_where_the_cluster_can_and_goes_with_the_runtime_class():
    policy = render(flags=[MUTATING])["MutatingAdmissionPolicy"]
    assert policy["apiVersion"] == "admissionregistration.k8s.io/v1beta1"
    assert render("remove=true", flags=[MUTATING]).keys() == {"DaemonSet"}


def test_the_installer_has_the_charts_defaults(tmp_path):
    settings = {"store": "s3://bucket/prefix", "cache_size": "20G"}
    assert read(render(), tmp_path) == values.InstallValues(settings)


def test_text_stays_text_and_numbers_stay_whole(tmp_path):
    text = "a: \"b\"\n- {{ c }} $(d) 'é'"
    chosen = {"env": {"TEXT": text, "COUNT": 30000000}, "image": {"tag": 20270101}}
    chosen |= {"cache": {"size": 50_000_000_000}, "metrics": {"enabled": True}}
    (tmp_path / "chosen.yaml").write_bytes(b"\xef\xbb\xbf" + json.dumps(chosen).encode() + b"\r\n")
    resources = render(flags=[f"--values={tmp_path}/chosen.yaml"])
    found = read(resources, tmp_path)
    assert found.env == {"TEXT": text, "COUNT": "30000000"}
    assert (found.settings["cache_size"], found.metrics) == (50_000_000_000, "0.0.0.0:9750")
    (container,) = resources["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "example.test/snapfs:20270101"


def test_keys_reach_the_pod_only_as_files_and_not_for_a_removal(tmp_path):
    signers = f"# Ours.\r\n{SIGNERS} a comment\r\n"
    (tmp_path / "signers").write_text(signers)
    chosen = "credentials.secret=store", "encryption.secret=one", "signing.secret=two.a"
    resources = render(*chosen, flags=[f"--set-file=signing.allowedSigners={tmp_path}/signers"])
    found, pod = read(resources, tmp_path), resources["DaemonSet"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume.get("secret") for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert [mounted[path] for path in (found.secret, found.key_secret, found.signing_secret)] == [
        {"secretName": name, "defaultMode": 0o400} for name in ("store", "one", "two.a")
    ]
    assert found.allowed_signers == signers and not {"env", "envFrom"} & container.keys()
    pod = render(*chosen, "remove=true")["DaemonSet"]["spec"]["template"]["spec"]
    assert [volume["name"] for volume in pod["volumes"]] == ["values"]


def test_an_upgrade_can_reuse_the_values_of_a_chart_that_knew_no_keys(tmp_path):
    """With --reuse-values, helm takes the old chart's defaults in place of the new one's."""
    chart = shutil.copytree(DEPLOY / "chart", tmp_path / "chart")
    defaults = yaml.safe_load((chart / "values.yaml").read_text())
    del defaults["encryption"], defaults["signing"]
    (chart / "values.yaml").write_text(json.dumps(defaults))
    assert render(chart=chart) == render()


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        (f"encryption.secret={KEY}", "The value encryption holds a key"),
        (f"encryption.command=echo {KEY}", "The value encryption holds a key"),
        (f"env.MY_KEY={KEY}", "The value env holds a key"),
        ("signing.allowedSigners=-----BEGIN OPENSSH PRIVATE KEY-----", "signing holds a key"),
        ("encryption.secret=a,encryption.command=b", "only one of"),
        ("encryption.key=a", "'key' not allowed"),
        ("signing.secret=/root/key", "signing.secret must be the name of a Secret"),
        ("signing.allowedSigners=", "needs a line such as"),
        ("signing.allowedSigners=true", "needs a line such as"),
        (f"signing.allowedSigners=# {SIGNERS}", "needs a line such as"),
        (f"signing.allowedSigners={SIGNERS.removeprefix('ci ')}", "needs a line such as"),
        ("encryption.secret=a,settings.Key-Command=b", "Remove settings.Key-Command"),
        (f"signing.allowedSigners={SIGNERS},env.SNAPFS_CONFIG=/a", "Remove env.SNAPFS_CONFIG"),
    ],
)
def test_helm_refuses_values_that_expose_a_key_or_leave_one_unused(chosen, cause):
    done = helm("template", *(f"--set={value}" for value in (*REQUIRED, chosen)))
    assert done.returncode and cause in done.stderr and KEY not in done.stderr


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("store.url=", "Set store.url"),
        ("image.repository=", "Set image.repository"),
        ("store.URL=s3://b", "URL"),
        ("paths.root=opt", "root"),
        ("metrics.port=70000", "port"),
        ("containerd.restart=reboot", "restart"),
        ("settings.store=s3://b", "Remove settings.store"),
        ("env.AWS_SECRET_ACCESS_KEY=x", "credentials.secret"),
    ],
)
def test_helm_refuses_a_bad_value(value, cause):
    done = helm("template", *(f"--set={value}" for value in (*REQUIRED, value)))
    assert done.returncode and cause in done.stderr


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("paths.root=/opt/my programs", "can't be a path"),
        ("paths.state=/var/../etc", "can't be a path"),
        ("cache.folder=/var/lib/snapfs/cache", "must not overlap"),
        ("env.A;B=1", "not the name of a variable"),
    ],
)
def test_the_installer_refuses_a_bad_value(value, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        read(render(value), tmp_path)


def test_the_manual_names_every_value():
    page = (DEPLOY.parents[1] / "docs/kubernetes-install.md").read_text()
    names = set()
    for key, value in yaml.safe_load((DEPLOY / "chart/values.yaml").read_text()).items():
        has_parts = isinstance(value, dict) and value and key not in ("nodeSelector", "resources")
        names |= {f"{key}.{part}" for part in value} if has_parts else {key}
    assert names - set(re.findall(r"`([\w.]+)`", page)) == set()
