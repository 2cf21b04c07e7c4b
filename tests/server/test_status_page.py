"""The status page, in a real Chromium."""

import os
import re
import resource
import signal

import pytest

from rdmad.diagnosis.classifier import CATALOGUE
from rdmad.protocol.reasons import Reason
from tests.server.test_runs import NOTHING, joined, made
from tests.support.browser import needs_browser, start_browser
from tests.support.daemon import device, eventually

MARKUP = ["<script>", "<img src=x onerror=\"document.title='taken'\">"]
# The least contrast of any text under a selector, by the formula of WCAG 2, with opacity and tints taken into account.
LEAST_CONTRAST = """(() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (colour, alpha) => Object.assign(pen, { fillStyle: colour, globalAlpha: alpha }).fillRect(0, 0, 1, 1);
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const light = () => {
    const [red, green, blue] = [...pen.getImageData(0, 0, 1, 1).data].map((value) => linear(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const styles = (node) => (node ? [...styles(node.parentElement), getComputedStyle(node)] : []);
  const hasText = (node) => node.checkVisibility() && [...node.childNodes].some((each) => each.data?.trim());
  return Math.min(...[...document.querySelectorAll(arguments[0])].filter(hasText).map((node) => {
    let alpha = 1;
    for (const style of styles(node)) paint(style.backgroundColor, (alpha *= style.opacity));
    const behind = light();
    paint(getComputedStyle(node).color, alpha);
    return Math.max(behind / light(), light() / behind);
  }));
})()"""

pytestmark = needs_browser


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with start_browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser
        browser.call("/url", url="about:blank")


def appear_everywhere(daemon, holder):
    daemon.open(holder=holder)
    daemon.open(holder=holder, device="absent")
    daemon.post("/v1/mad/subscriptions", device="sim0", mgmt_class=9, max_messages=100, holder=holder)


def test_it_follows_the_daemon(start_daemon, browser):
    daemon = start_daemon(device(max_qp=10))
    browser.visit(daemon)
    assert browser.text("#simulated") == "SIMULATED"
    assert "Port 1 active" in browser.text("#devices")
    assert browser.text("#holders") == "Nobody holds anything."

    daemon.open(holder="trainer")
    daemon.fault("sim0", "fail_create", count=3)
    daemon.open(holder="latecomer")
    daemon.post("/v1/mad/subscriptions", device="sim0", mgmt_class=9, max_messages=100)
    daemon.fault("sim0", "mad_flood", mgmt_class=9, count=1000, source_lid=7)
    browser.sees("#mads", r"100 of 100 .* 100 900 . LID 7")
    browser.sees("#fallbacks", r"1 fallback latecomer sim0 .* ago .* no_memory")
    browser.sees("#holders", "trainer")
    assert "QPs 9 free of 10" in browser.text("#devices")
    assert browser.evaluate("document.querySelector('#totals .line').getBBox().height") > 0

    daemon.fault("sim0", "port_down")
    eventually(lambda: "Port 1 down" in browser.text("#devices"), 30)
    assert not browser.complaints()
    fetched = browser.evaluate("performance.getEntriesByType('resource').map(each => each.name)")
    assert all(url.startswith(f"http://{daemon.address}/") for url in fetched)


def test_other_peoples_text_stays_text(start_daemon, browser):
    daemon = start_daemon()
    for holder in [*MARKUP, "right\u202eleft"]:
        appear_everywhere(daemon, holder)
    browser.visit(daemon)
    browser.click("#findings summary")
    browser.sees("#findings", "right.*left")
    assert "\u202e" not in browser.text("#findings")
    for section in ("#holders", "#shortfalls", "#fallbacks", "#mads"):
        assert all(name in browser.text(section) for name in MARKUP)
        assert "\u202e" not in browser.text(section)
    assert browser.evaluate("document.querySelectorAll('main script, main img').length") == 0
    assert not browser.complaints()


def test_it_shows_quotas_and_the_peaks_of_a_holder_that_exited(start_daemon, browser):
    daemon = start_daemon('[[quota]]\nholder = "trainer"\nconnections = 4')
    daemon.open(holder="trainer")
    daemon.ctl("sim", "storm", "--connections", 7)
    browser.visit(daemon)
    assert "holder trainer 1 3 free of 4" in browser.text("#quotas")
    eventually(lambda: re.search(r"rdmactl pid:.* 7 .* ago", browser.text("#exited")), 30)


def shown(text):
    """Backticks mark code, and are not shown."""
    return " ".join(text.replace("`", "").split())


def test_it_opens_with_the_verdict_and_each_fix_on_a_phone_too(start_daemon, browser):
    daemon = start_daemon(device() + device("sim1"))
    browser.visit(daemon)
    assert browser.text("#verdict h2") == "Fit for jobs"
    colour_when_fit = browser.colour_of_verdict()
    daemon.fault("sim0", "port_down")
    daemon.fault("sim1", "port_down")
    browser.sees("#findings", "sim0/1 port_lost .* sim1/1 port_lost")
    assert browser.text("#verdict h2") == "Unfit for jobs"
    assert browser.colour_of_verdict() != colour_when_fit
    assert browser.evaluate("document.title").startswith("Unfit for jobs")
    for finding in daemon.get("/v1/findings?scope=node")["items"]:
        assert f"Fix: {shown(finding['fix'])}" in browser.text("#findings")
    browser.emulate(width=360, height=640)
    assert browser.box("#findings .fix")["bottom"] < 640
    tops = [
        browser.box(each)["top"] for each in ("#verdict", "#findings", "#jobs", "#incidents", "#totals", "#devices")
    ]
    assert tops == sorted(set(tops))
    daemon.fault("sim0", "port_up")
    daemon.fault("sim1", "port_up")
    browser.sees("#verdict", "^Fit for jobs")


def test_it_shows_jobs_and_the_latest_refusals_and_stays_fit(start_daemon, browser):
    daemon = start_daemon()
    for number in range(101, 108):
        daemon.fault("sim0", "refuse", cgroup=f"/system.slice/slurmstepd.scope/job_{number}/step_0")
    browser.visit(daemon)
    assert browser.text("#incidents .name") == "slurm:107 slurm:106 slurm:105 slurm:104 slurm:103"
    assert f"Fix: {shown(daemon.get('/v1/refusals')['items'][-1]['fix'])}" in browser.text("#incidents")
    browser.click("#findings summary")
    browser.sees("#findings", "job warning slurm:107 .* Fix: ")
    assert browser.text("#verdict h2") == "Fit for jobs"
    browser.sees("#jobs", "slurm:107")
    browser.filter("slurm:101")
    browser.sees("#incidents .name", "^slurm:101$")
    browser.sees("#jobs .name", "^slurm:101$")


def test_a_fallback_is_told_in_the_words_of_the_manual(start_daemon, browser):
    daemon = start_daemon(device())
    daemon.fault("sim0", "fail_create", count=3)
    daemon.open(holder="latecomer")
    browser.visit(daemon)
    meaning, fix = map(shown, CATALOGUE[Reason.NO_MEMORY][1:3])
    for section in ("#shortfalls", "#fallbacks"):
        assert f"{meaning} Fix: {fix}" in browser.text(section)
        assert "ENOMEM" not in browser.text(section)
    browser.click("#shortfalls summary")
    daemon.open(holder="other", device="absent")
    browser.sees("#shortfalls", "1 on TCP other")
    assert "create_qp failed with ENOMEM" in browser.text("#shortfalls")


def test_a_removed_device_and_its_connections_on_tcp_show_after_a_restart_too(start_daemon, browser):
    daemon = start_daemon(device() + device("sim1"))
    for _ in range(3):
        daemon.open(holder="trainer", device="sim0")
    browser.visit(daemon)
    assert browser.text("#shortfalls") == "None is interrupted, on TCP or shrunken."
    daemon.fault("sim0", "remove")
    browser.sees("#shortfalls", "3 on TCP trainer .* was removed")
    browser.sees("#devices", "sim0 port_lost Gone")
    browser.visit(daemon)
    assert browser.text("#devices h3") == "sim0 sim1"
    daemon.kill()
    daemon.start()
    browser.visit(daemon)
    assert re.search("3 on TCP trainer .* was removed", browser.text("#shortfalls"))


def test_interrupted_connections_do_not_count_as_working(start_daemon, browser):
    daemon = start_daemon(device() + device("sim1"))
    for name in ("sim0", "sim0", "sim1"):
        daemon.open(holder="trainer", device=name)
    daemon.fault("sim0", "port_down")
    browser.visit(daemon)
    assert re.match("Working on RDMA 1 .* 2 interrupted", browser.text("#totals"))
    assert re.match("2 interrupted trainer sim0 .* The port went down", browser.text("#shortfalls"))
    daemon.fault("sim0", "port_up")
    browser.sees("#totals", "^Working on RDMA 3 ")
    browser.sees("#shortfalls", "^None")


def test_shrunken_and_elastic_grants_show(start_daemon, browser):
    daemon = start_daemon(device())
    daemon.fault("sim0", "fail_create")
    daemon.open(holder="squeezed")
    daemon.open(holder="whole")
    joined(daemon).call("RunReport", made=[made(1), made(2, 16), made(3, 16)], promised=NOTHING)
    browser.visit(daemon)
    assert browser.text("#shortfalls .badge") == "1 shrunken 2 elastic"
    assert re.match("Working on RDMA 5 1 shrunken, 2 elastic", browser.text("#totals"))
    browser.click("#shortfalls summary")
    assert "queues of 32/96, where 64/192 was asked" in browser.text("#shortfalls")


def test_a_resting_device_and_failing_storage_stand_out(start_daemon, browser):
    daemon = start_daemon(device())
    browser.visit(daemon)
    colour_when_well = browser.colour_of_verdict()
    daemon.fault("sim0", "fail_create", errno="EIO", count=1000)
    for _ in range(3):
        daemon.open()
    browser.sees("#findings", "device_resting .* Fix: ")
    browser.sees("#devices .marked", "sim0 .* device_resting .* No grants: .* rested")
    assert browser.colour_of_verdict() != colour_when_well
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    assert daemon.request("POST", "/v1/connections").status == 503
    browser.sees("#findings", "storage_failing .* Fix: ")


def test_holders_rank_as_in_rdmactl(start_daemon, browser):
    daemon = start_daemon(device())
    daemon.open(holder="most-blocks")
    for block_size in (64, 128):
        daemon.open(holder="most-slabs", block_size=block_size, send_wr=16, recv_wr=48)
    line = daemon.varlink()
    line.call("Pin", id="buffer", device_id=daemon.get("/v1/devices/sim0")["id"], size_bytes=1 << 30)
    browser.visit(daemon)
    expected = [f"pid:{os.getpid()}", "most-slabs", "most-blocks"]
    for text in (browser.text("#holders"), daemon.ctl("holders").stdout):
        assert re.findall(r"pid:\d+|most-\w+", text) == expected


def test_the_largest_and_the_smallest_of_over_a_thousand_holders_are_found(start_daemon, browser):
    daemon = start_daemon('pool.limit = "4GiB"\nsizing.queue_memory = "1GiB"')
    for number in range(1001):
        daemon.open(holder=f"hay{number}", block_size=64)
    daemon.open(holder="needle", device="absent")
    daemon.open(holder="giant", block_size=65536)
    browser.visit(daemon)
    assert browser.text("#holders .name").startswith("giant hay0 ")
    assert "The 25 largest of 1,003." in browser.text("#holders") and "needle" not in browser.text("#holders")
    browser.filter("NEED")
    browser.sees("#holders .name", "^needle$")


def test_every_recent_fallback_shows_and_the_filter_narrows_them(start_daemon, browser):
    daemon = start_daemon()
    names = [f"rank{number:02}" for number in range(20)]
    for name in names:
        daemon.close(daemon.open(holder=name, device="absent"))
    browser.visit(daemon)
    assert browser.text("#fallbacks .name").split() == names[::-1]
    browser.filter("RANK03")
    browser.sees("#fallbacks .name", "^rank03$")


@pytest.mark.parametrize("selected", ["first", "second", "third"])
def test_a_selection_stays_with_its_holder_when_the_order_changes(start_daemon, browser, selected):
    daemon = start_daemon()
    for name in ("first", "second", "third"):
        daemon.open(holder=name)
    browser.visit(daemon)
    name = "[...document.querySelectorAll('#holders .name')].find(each => each.innerText == arguments[0]).firstChild"
    browser.evaluate(f"getSelection().setBaseAndExtent({name}, 0, {name}, arguments[0].length)", selected)
    for holder in ("third", "third", "second"):
        daemon.open(holder=holder)
    daemon.open(holder="newcomer", block_size=65536)
    browser.sees("#holders .name", "^newcomer third second first$")
    assert browser.evaluate("getSelection().toString()") == selected


def test_plots_have_a_scale_and_budgets_say_what_is_free(start_daemon, browser):
    daemon = start_daemon(f'pool.limit = "64MiB"\n{device()}')
    for _ in range(3):
        daemon.open()
    browser.visit(daemon)
    assert browser.text("#totals .tile:first-child .values") == "3 0"
    assert browser.text("#totals .tile:last-child .values") == "4 MiB 0"
    assert re.fullmatch(r".\d+ (s|min) latest", browser.text("#devices .times"))
    assert "Pool 4 MiB 60 MiB free of 64 MiB" in browser.text("#totals")


def test_old_figures_have_a_date_and_stay_readable(start_daemon, browser):
    daemon = start_daemon(device() + device("sim1"))
    appear_everywhere(daemon, "trainer")
    daemon.fault("sim1", "refuse")
    daemon.fault("sim1", "port_down")
    browser.visit(daemon)
    browser.sees("#verdict", "Unfit")

    def least_contrast(scheme):
        browser.emulate(scheme=scheme)
        return browser.evaluate(LEAST_CONTRAST, "body *")

    assert least_contrast("dark") >= 4.5 and least_contrast("light") >= 4.5
    colour_when_live = browser.colour_of_verdict()
    daemon.kill()
    browser.sees("#notice", r"rdmad is not answering: .* is from \d+ \w+ 20\d\d\D+\d\d:\d\d:\d\d ")
    assert browser.colour_of_verdict() != colour_when_live
    assert least_contrast("dark") >= 4.5 and least_contrast("light") >= 4.5


def test_the_verdict_does_not_wait_for_the_holders(start_daemon, browser):
    daemon = start_daemon()
    browser.visit(daemon)
    never_answer = "(url, options) => /holders|job/.test(url) ? new Promise(() => window.isHeld = true) : real(url)"
    browser.evaluate(f"void (real => window.fetch = {never_answer})(window.fetch)")
    eventually(lambda: browser.evaluate("window.isHeld"))
    daemon.fault("sim0", "port_down")
    browser.sees("#verdict", "Unfit")


def test_it_says_when_the_daemon_stops_answering(start_daemon, browser):
    daemon = start_daemon()
    browser.visit(daemon)
    assert not browser.text("#notice")
    daemon.process.send_signal(signal.SIGSTOP)
    eventually(lambda: "not answering: no reply" in browser.text("#notice"), 30)
    daemon.process.send_signal(signal.SIGCONT)
    eventually(lambda: not browser.text("#notice") and browser.text("#pulse") == "live", 30)
    daemon.kill()
    eventually(lambda: "cannot be reached" in browser.text("#notice"), 30)
    assert "sim0" in browser.text("#devices")


def test_an_empty_host_is_not_called_simulated(start_daemon, browser, tmp_path):
    browser.visit(start_daemon("monitor_only = true", "--sysfs", tmp_path, simulate=False))
    assert browser.text("header .badge") == "monitor only"
    assert browser.text("#devices") == "This host has no RDMA device."
    assert not browser.complaints()


def test_it_fits_a_phone_and_has_a_dark_theme(start_daemon, browser):
    daemon = start_daemon()
    appear_everywhere(daemon, "W" * 128)
    daemon.fault("sim0", "refuse", cgroup=f"/system.slice/{'W' * 128}.service")
    daemon.fault("sim0", "port_down")
    browser.visit(daemon)
    background = "getComputedStyle(document.body).backgroundColor"
    light = browser.evaluate(background)
    browser.emulate(width=360, scheme="dark")
    assert browser.evaluate(background) != light
    boxes = "[...document.querySelectorAll('html, .card')]"
    assert browser.evaluate(f"{boxes}.every(each => each.scrollWidth <= each.clientWidth)")


def test_a_job_has_a_page_whose_link_can_be_sent(start_daemon, browser):
    daemon = start_daemon(device())
    daemon.fault("sim0", "refuse", cause="peer_unreachable")
    browser.visit(daemon)
    browser.click("#jobs a")
    browser.sees("#story", "^Job slurm:106 failed")
    assert browser.evaluate("location.hash") == "#job=slurm:106" and not browser.text("#jobs")
    browser.visit(daemon, "#job=slurm:106")
    browser.sees("#story", "status 12 .* Fix: .* Timeline .* peer_unreachable .* Peers .* 192.0.2.99 sim0/1 .* Unseen")
    marks = browser.evaluate("[...document.querySelectorAll('.timeline .mark')].map(each => each.getBBox().x)")
    assert len(marks) == 4 and marks == sorted(marks) and marks[0] < marks[-1]
    assert browser.evaluate(LEAST_CONTRAST, "body *") >= 4.5 and not browser.complaints()
    browser.emulate(width=360)
    assert browser.evaluate(
        "[...document.querySelectorAll('html, .card')].every(each => each.scrollWidth <= each.clientWidth)"
    )
    browser.visit(daemon, "#job=%3Cimg%3E")
    browser.sees("#story", "no job <img> has been seen")


@pytest.fixture
def crowded(start_daemon):
    daemon = start_daemon(device() + device("sim1") + '[[quota]]\nholder = "trainer"\nconnections = 4')
    for number in (106, *range(1060, 1070), *range(10600, 10630)):
        daemon.fault("sim0", "refuse", cgroup=f"/slurm/job_{number}")
    appear_everywhere(daemon, "trainer")
    return daemon


def test_the_filter_is_at_the_top_covers_all_counts_and_puts_an_exact_match_first(crowded, browser):
    browser.visit(crowded)
    browser.emulate(width=360, height=640)
    browser.sees("#findings", "^42 findings about jobs$")
    assert browser.box("#filter")["bottom"] < 150 and browser.box("#jobs")["top"] < 640
    browser.filter("slurm:106")
    browser.sees("#hits", "^123 hits$")
    assert [browser.text(f"#{each} .name").split()[0] for each in ("jobs", "incidents")] == ["slurm:106"] * 2
    assert [browser.text(each) for each in ("#devices h3", "#quotas", "#mads .name")] == [""] * 3
    assert browser.evaluate("location.hash") == "#filter=slurm:106"
    browser.click("#incidents button")
    browser.sees("#incidents", "The 20 latest of 41")


def test_the_filter_and_the_section_come_from_the_address(crowded, browser):
    browser.visit(crowded, "#filter=sim1&section=devices")
    browser.sees("#devices h3", "^sim1$")
    assert browser.evaluate("document.querySelector('#filter').value") == "sim1"
    browser.visit(crowded, "#section=totals")
    assert browser.box("#bar")["bottom"] < browser.box("#totals")["top"] < 200


def test_what_is_being_read_stays_put_and_the_notice_covers_no_link(crowded, browser):
    browser.visit(crowded, "#section=totals")
    before = browser.box("#totals")["top"]
    for name in ("sim0", "sim1"):
        crowded.fault(name, "port_down")
    browser.sees("#findings", "sim1/1 port_lost")
    browser.sees("#incidents", "this node")
    assert browser.box("#totals")["top"] == pytest.approx(before, abs=2)
    crowded.kill()
    browser.sees("#notice", "not answering")
    assert 0 <= browser.box("#notice")["bottom"] <= browser.box("nav")["top"]


def test_a_full_device_is_marked_a_fix_has_its_detail_and_no_age_is_claimed_from_a_restart(start_daemon, browser):
    daemon = start_daemon(device(max_qp=2))
    for _ in range(3):
        daemon.open(holder="trainer")
    daemon.kill()
    daemon.start()
    daemon.open(holder="latecomer")
    browser.visit(daemon)
    browser.sees("#devices .marked", "sim0 .* headroom_low")
    browser.sees("#shortfalls", r"trainer .*for at least \d+ s")
    browser.click("#findings summary")
    browser.sees("#findings", "latecomer went to TCP .* Detail: .*")
    assert not browser.text("#findings .end")


def test_a_slab_that_is_registered_on_two_devices_is_granted_once(start_daemon, browser):
    daemon = start_daemon(device() + device("sim1") + device("sim2"))
    for name in ("sim0", "sim1", "sim2"):
        daemon.open(holder="spread", device=name, block_size=64, send_wr=16, recv_wr=48)
    for block_size in (64, 128):
        daemon.open(holder="two-slabs", device="sim0", block_size=block_size, send_wr=16, recv_wr=48)
    browser.visit(daemon)
    assert browser.text("#holders .name") == "two-slabs spread"
