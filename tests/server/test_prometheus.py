"""The files in config/ work with a real Prometheus, against what the daemon really exports."""

import contextlib
import http.client
import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest

from tests.support.daemon import PATIENCE_SECONDS, Daemon, device, eventually
from tests.support.sysfs import write_device

CONFIG = Path(__file__).parents[2] / "config"
ALERTS = re.findall(r"- alert: (\w+)", (CONFIG / "alerts.yml").read_text())
COUNTERS = (
    "counters/port_rcv_data",
    "counters/port_xmit_data",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "counters/symbol_error",
    "counters/link_downed",
    "hw_counters/out_of_buffer",
    "hw_counters/a_vendors_own",
    "hw_counters/rp_cnp_handled",
    "hw_counters/np_ecn_marked_roce_packets",
    "hw_counters/roce_adp_retrans",
    "counters/port_xmit_wait",
)
# They need an interface with such counters, or a live job. Other tests see their samples.
WITHOUT_SAMPLES = ("rdmad_pause_seconds_total", "rdmad_job_pinned_bytes", "rdmad_job_objects")


def finding(id, subject="a", severity="failure"):
    return f'rdmad_finding{{id="{id}", severity="{severity}", subject="{subject}"}}'


def info(node, firmware="1", board="MT_1"):
    return f'rdmad_infiniband_info{{instance="{node}", device="d", board_id="{board}", firmware_version="{firmware}"}}'


def port(name, node):
    return f'rdmad_infiniband_{name}{{instance="{node}", device="d", port="1"}}'


def from_nothing(values):
    """The series does not exist until it has its last value."""
    last = values.split()[-1].partition("x")[0]
    return f"_x9 {last}x21" if "x4" not in values and "x5" not in values else f"_x25 {last}x5"


# For each alert, series with a sample a minute: {series: (values that set it off, values that must not)}.
STORIES = {
    "RdmadDown": {'up{job="rdmad"}': ("1x20 0x9", "1x29 0")},
    # For a finding, None: it is there in only one of the two cases.
    "RdmadPortDown": {finding("port_lost", "a/1"): ("1x30", "1x20 stale"), finding("port_lost", "b"): (None, "1x30")},
    "RdmadDeviceLost": {finding("port_lost", "a"): ("1x30", "1x20 stale"), finding("port_lost", "b/1"): (None, "1x30")},
    "RdmadNodeUnfit": {
        finding("driver_error"): ("1x30", None),
        finding("driver_error", "b", "warning"): (None, "1x30"),
    },
    "RdmadNodeDegraded": {
        finding("pcie_degraded", "a", "warning"): ("1x30", "_x25 1x5"),
        finding("port_down", "uncabled/1", "warning"): (None, "1x30"),
    },
    "RdmadDeviceStale": {"rdmad_device_stale": ("0x20 1x9", "0x29 1")},
    "RdmadDeviceResting": {"rdmad_device_resting": ("0x20 1x9", "0x29 1")},
    "RdmadLinkFlapping": {finding("link_flapping"): ("1x30", "1x20 stale")},
    "RdmadLinkErrors": {finding("errors_rising", "a/1", "warning"): ("1x30", "_x25 1x5")},
    "RdmadTracingOff": {finding("tracing_off", "rdmad", "warning"): ("1x30", "_x25 1x5")},
    "RdmadCallsRefused": {"rdmad_refusals_total": ("0x25 3x4", "3x30")},
    "RdmadDeviceNearlyFull": {
        "rdmad_device_objects": ("95x30", "95x30"),
        "rdmad_device_objects_limit": ("99x30", "0x30"),
    },
    "RdmadQueueMemoryTight": {'rdmad_budget_used_ratio{budget="queue_memory"}': ("0.72x30", "0.6x30")},
    "RdmadPoolTight": {'rdmad_budget_used_ratio{budget="pool"}': ("0.72x30", "0.6x30")},
    "RdmadFallingBack": {
        'rdmad_fallbacks_total{reason="memlock"}': ("0x25 1x4", "3x30"),
        'rdmad_fallbacks_total{reason="peer_declined"}': ("0+1x30", "0+1x30"),
    },
    "RdmadQuotaNearlyFull": {"rdmad_quota_used_ratio": ("0.95x30", "0.8x30")},
    "RdmadJobIncident": {
        'rdmad_job_incident_timestamp_seconds{job_id="1", instance="a"}': ("_x25 1490x5", "10x30"),
        'rdmad_job_incident_timestamp_seconds{job_id="1", instance="b"}': ("_x25 1495x5", "15x30"),
    },
    "RdmadFirmwareDiffers": {
        info("a"): ("1x30", "1x30"),
        info("b"): ("1x30", "1x30"),
        info("c", firmware="2"): ("1x30", None),
        info("d", firmware="2", board="other"): (None, "1x30"),
    },
    "RdmadRateDiffers": {
        **{info(node): ("1x30", "1x30") for node in "abc"},
        **{
            port("rate_bytes_per_second", node): (f"{rate}x30",) * 2
            for node, rate in zip("abc", (50, 50, 1), strict=True)
        },
        **{port("state_id", node): ("4x30", "1x30" if node == "c" else "4x30") for node in "abc"},
    },
    "RdmadMadsDropped": {"rdmad_mad_dropped_total": ("0x25 900x4", "900x30")},
}

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs prometheus and promtool on PATH"
)


def promtool(*arguments, text=None):
    command = ["promtool", *arguments]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=PATIENCE_SECONDS)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    sysfs = tmp_path_factory.mktemp("sysfs")
    write_device(sysfs, "mlx5_0", **{f"ports/1/{name}": 7 for name in COUNTERS})
    quota = '[[quota]]\nholder = "a"\nconnections = 4\n'
    with Daemon(device() + device("sim1") + quota, "--sysfs", sysfs) as daemon:
        daemon.open(holder='a "quoted"\\name\n')
        daemon.fault("sim0", "fail_create", count=3)
        assert daemon.open(device="sim0")["transport"] == "tcp"
        daemon.fault("sim0", "refuse")
        daemon.fault("sim1", "port_down")
        yield daemon


@pytest.fixture(scope="module")
def query(daemon, tmp_path_factory):
    """Asks a Prometheus that runs on the example config, and has scraped the daemon often enough to give rates."""
    folder = tmp_path_factory.mktemp("prometheus")
    example = (CONFIG / "prometheus.yml").read_text()
    assert re.findall(r"- targets: (.*)", example) == ['["127.0.0.1:9474"]']
    (folder / "prometheus.yml").write_text(example.replace("127.0.0.1:9474", daemon.address).replace("15s", "1s"))
    shutil.copy(CONFIG / "alerts.yml", folder)
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    log = folder / "log"

    def address():
        assert server.poll() is None, log.read_text()
        text = log.read_text()
        return "ready to receive web requests" in text and re.search(r'Listening on"? address=(\S+)', text)

    def ask(expression):
        with contextlib.closing(http.client.HTTPConnection(found[1], timeout=PATIENCE_SECONDS)) as client:
            client.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
            reply = json.load(client.getresponse())
        assert reply["status"] == "success", (expression, reply)
        return reply["data"]["result"]

    with (
        log.open("w") as output,
        subprocess.Popen([*command, "--web.listen-address=127.0.0.1:0"], cwd=folder, stderr=output) as server,
    ):
        try:
            found = eventually(address)
            eventually(lambda: ask('sum_over_time(up{job="rdmad"}[1m]) >= 3'))
            yield ask
        finally:
            server.kill()


def test_every_query_of_the_dashboard_returns_data(query, daemon):
    dashboard = json.loads((CONFIG / "grafana-dashboard.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    filled_in = [
        each.replace("$instance", ".*").replace("$__rate_interval", "1m").replace("$__range", "1h")
        for each in expressions
    ]
    assert filled_in and not [
        each for each in filled_in if not query(each) and not any(name in each for name in WITHOUT_SAMPLES)
    ]
    assert all(f"# TYPE {name} " in daemon.get("/metrics") for name in WITHOUT_SAMPLES)
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", dashboard["templating"]["list"][1]["query"]).groups()
    assert query(metric)[0]["metric"][label]


def test_the_alerts_use_only_metrics_that_the_daemon_exports(query):
    names = set(re.findall(r"\brdmad_\w*[a-z]\b", (CONFIG / "alerts.yml").read_text()))
    assert names and not [name for name in names if not query(name)]


def test_the_example_config_is_valid():
    done = promtool("check", "config", CONFIG / "prometheus.yml")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_on_trouble_even_its_first_and_only_then(tmp_path, alert):
    def case(which, expected, change=str):
        firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
        return {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": change(values[which])}
                for name, values in STORIES[alert].items()
                if values[which]
            ],
            "promql_expr_test": [
                {"expr": firing, "eval_time": "30m", "exp_samples": [{"labels": "{}", "value": expected}]}
            ],
        }

    path = tmp_path / "test.yml"  # JSON is YAML too.
    path.write_text(
        json.dumps(
            {"rule_files": [str(CONFIG / "alerts.yml")], "tests": [case(0, 1), case(1, 0), case(0, 1, from_nothing)]}
        )
    )
    done = promtool("test", "rules", path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_finds_nothing_new_in_our_own_names(daemon):
    done = promtool("check", "metrics", text=daemon.get("/metrics"))
    findings = (done.stdout + done.stderr).splitlines()
    assert findings or done.returncode == 0
    inherited = re.compile(r"rdmad_infiniband_(?!hw_counter)")
    # The one exception: this name is part of the interface, and means a counter in the sysfs folder hw_counters.
    accepted = "rdmad_infiniband_hw_counter_total metric name should not include type 'counter'"
    assert not [line for line in findings if not inherited.match(line) and line != accepted]
