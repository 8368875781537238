"""Applies the manifests to a real API server on loopback. It has no nodes, so no pod runs."""

import re
import secrets
import subprocess
from contextlib import ExitStack

import pytest
import yaml
from support.service import wait_until

from phonoprint.daemon.local.child_process import ChildProcessGroup, allocate_port
from phonoprint.daemon.settings import Settings


@pytest.fixture
def run_kubectl(requires_server, find_program, run_program, tmp_path):
    """`run_kubectl(*arguments)` runs kubectl against a new API server."""
    etcd_url, peer_url = (f"http://127.0.0.1:{allocate_port()}" for _ in range(2))
    port, token = allocate_port(), secrets.token_hex(16)
    (tmp_path / "tokens").write_text(f"{token},test,1,system:masters\n")
    (tmp_path / "kubeconfig").touch()
    run_program("openssl", "genrsa", "-out", tmp_path / "key", "2048")
    server_options = {
        "etcd": f"--listen-client-urls={etcd_url} --advertise-client-urls={etcd_url} "
        f"--listen-peer-urls={peer_url}",
        "kube-apiserver": f"--etcd-servers={etcd_url} --bind-address=127.0.0.1 --cert-dir=. "
        f"--secure-port={port} --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        "--token-auth-file=tokens --anonymous-auth=false --service-account-issuer=test "
        "--service-account-key-file=key --service-account-signing-key-file=key",
    }
    kubectl = [find_program("kubectl"), f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    kubectl += ["--certificate-authority=apiserver.crt", "--kubeconfig=kubeconfig", "--cache-dir=."]

    def is_ready():
        process = subprocess.run(
            [*kubectl, "get", "--raw=/readyz"], capture_output=True, cwd=tmp_path
        )
        return process.returncode == 0

    with ExitStack() as cleanup:
        for name, options in server_options.items():
            cleanup.callback(
                ChildProcessGroup([find_program(name), *options.split()], tmp_path / "log").kill
            )
        wait_until(is_ready, 120)
        yield lambda *arguments, **options: run_program(
            *kubectl, *arguments, cwd=tmp_path, **options
        )


@pytest.fixture(scope="module")
def manifests(run_program, deploy_directory):
    output = run_program("kubectl", "kustomize", deploy_directory / "kubernetes").stdout
    return {item["kind"]: item for item in yaml.safe_load_all(output)}


def test_an_api_server_accepts_the_manifests_under_the_restricted_pod_standard(
    run_kubectl, deploy_directory
):
    apply = ["apply", "--validate=strict", "--warnings-as-errors"]
    assert (
        run_kubectl(*apply, "--kustomize", deploy_directory / "kubernetes").stdout.count(
            " created\n"
        )
        == 5
    )
    # A violation is reported, so the standard is enforced.
    create_unrestricted = [
        "create",
        "deployment",
        "unrestricted",
        "--image=none",
        "--namespace=phonoprint",
    ]
    assert "would violate PodSecurity" in run_kubectl(*create_unrestricted).stderr


def test_the_pods_probes_and_settings_match_the_daemon(manifests, service):
    (container,) = manifests["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["ports"] == [{"name": "metrics", "containerPort": Settings().metrics_port}]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        path = container[probe]["httpGet"]["path"]
        wait_until(lambda path=path: service.get_endpoint(path) == (200, "ok\n"))
    for name in (*manifests["ConfigMap"]["data"], *(entry["name"] for entry in container["env"])):
        assert (
            re.fullmatch("PHONOPRINT_(.+?)(_FILE)?", name)[1].lower() in Settings.__struct_fields__
        )
