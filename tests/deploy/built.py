"""What tools/test-deploy has built, and the files that it came from."""

from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
BUILT = ROOT / "build/deploy"
MANIFEST = ROOT / "deploy/kubernetes/rdmad.yaml"
EXAMPLE_POD = ROOT / "deploy/kubernetes/example-pod.yaml"


def package(kind, revision=1):
    (path,) = (BUILT / str(revision)).glob(f"*.{kind}")
    return path


def debian(suite):
    """The root of that system, with the deb installed."""
    return BUILT / "debian" / suite


def in_manifest(kind, name="rdmad"):
    objects = yaml.safe_load_all(MANIFEST.read_text())
    (found,) = (each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name))
    return found


def daemon_pod():
    """As the DaemonSet would make it."""
    template = in_manifest("DaemonSet")["spec"]["template"]
    metadata = template["metadata"] | {"name": "rdmad", "namespace": "rdmad"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
