"""The Kustomize output: valid by the Kubernetes schemas, consistent, and made of commands that work."""

import ipaddress
import os
import subprocess

import kubernetes_validate
import pytest
import yaml

from dataset_core import report
from dataset_core.protos import service_pb2 as pb
from dispatcher.observe import metrics
from tests.interop.deploy.containers import Network, reader, report_of
from tests.support import ROOT


@pytest.fixture(scope="module")
def objects():
    text = subprocess.check_output(["kubectl", "kustomize", ROOT / "deploy/kubernetes"])
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


@pytest.mark.parametrize("version", ["1.33", "1.36"])
def test_every_object_fits_its_schema(objects, version):
    assert len(objects) == 6
    for each in objects.values():
        kubernetes_validate.validate(each, version, strict=True)
    misspelt = {**objects["Deployment"], "spec": {**objects["Deployment"]["spec"], "replica": 1}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_selectors_ports_and_the_metric_name_what_exists(objects):
    policy = objects["NetworkPolicy"]["spec"]
    pods = {kind: objects[kind]["spec"]["template"] for kind in ("StatefulSet", "Deployment")}

    def selected(labels):
        return {kind for kind, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()}

    assert all(selected(objects[kind]["spec"]["selector"]["matchLabels"]) == {kind} for kind in pods)
    assert selected(objects["Service"]["spec"]["selector"]) == {"StatefulSet"}
    assert selected(policy["podSelector"]["matchLabels"]) == set(pods)
    commands = [word for pod in pods.values() for word in pod["spec"]["containers"][0]["command"]]
    listening = {int(word.partition("=")[2]) for word in commands if "port=" in word}
    assert {port["port"] for rule in policy["ingress"] for port in rule["ports"]} == listening
    # A trainer on its node's network reaches all but the dashboard.
    (rule,) = (rule for rule in policy["ingress"] if any("ipBlock" in peer for peer in rule["from"]))
    assert ipaddress.ip_address("10.130.0.7") in ipaddress.ip_network(rule["from"][-1]["ipBlock"]["cidr"])
    assert {port["port"] for port in rule["ports"]} == listening - {5051}

    autoscaler = objects["HorizontalPodAutoscaler"]["spec"]
    assert autoscaler["scaleTargetRef"]["name"] == objects["Deployment"]["metadata"]["name"]
    served = metrics.render(report.of_status(pb.Status(summary=pb.Summary(recommended_workers=7)))).decode()
    assert f"{autoscaler['metrics'][0]['external']['metric']['name']} 7.0" in served.splitlines()


@pytest.mark.timeout(300)
def test_the_pods_commands_pass_their_probes_and_serve_an_epoch(objects, images, tmp_path):
    image, state = images(), tmp_path / "state"
    state.mkdir()
    os.chown(state, 1000, 1000)
    with Network(tmp_path) as network:
        mounts = [(network.hosts_file, "/etc/hosts", True), (state, "/state", False)]
        for kind, name in (("StatefulSet", objects["Service"]["metadata"]["name"]), ("Deployment", "worker")):
            (container,) = objects[kind]["spec"]["template"]["spec"]["containers"]
            network.attach(name)
            values = {"secretKeyRef": "a-token", "fieldRef": network.addresses[name], "resourceFieldRef": "1"}
            environment = {each["name"]: values[next(iter(each["valueFrom"]))] for each in container["env"]}
            server = network.start(name, image.command(container["command"], environment, mounts))
            for probe in (container["readinessProbe"], container["livenessProbe"]):
                network.await_health(name, image.command(probe["exec"]["command"], environment), server)
        network.attach("trainer")
        environment = {"DATASET_SERVICE_TOKEN": "a-token", "DATASET_SERVICE_ADDRESS": "dataset-dispatcher:5050"}
        trainer = image.command(["python", *reader("dc.range(1000)")], environment, mounts)
        found = report_of(network.run("trainer", trainer))
    assert found["ids"] == list(range(1000))
    assert found["protocols"] == {f"{network.addresses['worker']}:5060": "tcp"}
