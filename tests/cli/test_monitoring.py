import datetime
import http.client
import json
import socket

import psutil
from prometheus_client.parser import text_string_to_metric_families

from dasgd_node.deploy.monitoring import health_page, serving
from tests.deploy.running import ENDLESS, prepared, running
from tests.harness import dasgd, eventually, free_ports, metrics, ring


def get(port, path):
    """The status and the body, or nothing if no server is there yet."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionRefusedError:
        return None
    finally:
        connection.close()


def scrape(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def listening(process):
    held = psutil.Process(process.pid).net_connections()
    return {tuple(item.laddr) for item in held if item.status == psutil.CONN_LISTEN}


def test_a_node_that_only_dials_out_has_metrics_health_and_a_json_log(devices):
    peers = [{"id": "n0"}, {"id": "n1", "listen": False}]
    device = devices(ring(peers=peers, training={"iterations": 20}))
    port, health = map(str, free_ports(2))
    device.start("n1", extra=["--metrics", port, "--health", health, "--log-format", "json"])
    assert eventually(lambda: get(health, "/healthz"), "the health server")[0] == 200
    eventually(lambda: get(port, "/metrics"), "the metrics server")
    eventually(lambda: scrape(port)["dasgd_state", "n1", "waiting"], "n1 to wait")
    assert [get(health, path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [200, 503, 404]
    assert scrape(port)["dasgd_link_up", "n0", "n1"] == 0
    assert listening(device.processes["n1"]) == {("127.0.0.1", int(p)) for p in (port, health)}

    with running(device.path, "n0") as network:
        network.until_paused()
        eventually(lambda: scrape(port)["dasgd_iteration", "n1"] == 3, "n1 to reach the pause")
        scraped, ready = scrape(port), get(health, "/readyz")[0]
        network.finish()
    assert device.wait("n1") == [0]
    rows = metrics(device.out / "n1")
    assert (ready, scraped["dasgd_link_up", "n0", "n1"]) == (200, 1)
    assert scraped["dasgd_loss", "n1"] in [row["loss"] for row in rows[2:4]]
    assert scraped["dasgd_stepsize", "n1"] in [row["stepsize"] for row in rows[2:4]]
    assert 0 < scraped["dasgd_sent_bytes_total", "n1"] < rows[-1]["bytes_sent"]

    entries = list(map(json.loads, device.log("n1").splitlines()))
    assert all(datetime.datetime.fromisoformat(entry["time"]).tzinfo for entry in entries)
    assert {entry["peer"] for entry in entries} == {"n1"}
    assert any(entry.get("state") == "training" for entry in entries)
    assert (entries[-1]["message"], entries[-1]["iterations"]) == ("finished", 20)


def test_nothing_but_grpc_is_served_unless_asked_for(devices):
    device = devices(ring(2))
    device.start("n0")
    eventually(lambda: "waiting for n1" in device.log("n0"), "n0 to wait")
    port = int(device.document["peers"][0]["address"].split(":")[1])
    assert {held for _, held in listening(device.processes["n0"])} == {port}


def test_a_hung_node_fails_its_liveness_probe(tmp_path):
    path = prepared(tmp_path, ring(1, network={"busy_timeout": 0.5}, **ENDLESS))
    (port,) = free_ports(1)
    with running(path) as network:
        network.until_paused()
        with serving(health_page(network.nodes["n0"].status), f"127.0.0.1:{port}", "health"):
            eventually(lambda: get(port, "/healthz")[0] == 503, "the probe to fail")
            network.release()
            eventually(lambda: get(port, "/healthz")[0] == 200, "the probe to pass")


def test_a_taken_metrics_port_is_an_error_in_the_json_log(tmp_path):
    command = ["node", prepared(tmp_path, ring(2)), "--id", "n0", "--out", tmp_path / "out"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = dasgd(*command, "--metrics", port, "--log-format", "json")
    entry = json.loads(result.stderr)
    assert (result.returncode, entry["level"]) == (2, "error")
    assert f"cannot serve metrics on 127.0.0.1:{port}" in entry["message"]


def test_control_characters_in_a_message_do_not_reach_the_terminal(tmp_path):
    result = dasgd("check", tmp_path / "\x1b]0;title\x07\nerror: forged")
    assert r"\x1b]0;title\x07" + "\n  error: forged" in result.stderr
