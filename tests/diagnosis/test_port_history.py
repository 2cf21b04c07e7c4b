from rdmad.diagnosis.port_history import PortHistory, WorkedDevice, WorkedPort

MONTH_SECONDS = 31 * 86_400


def test_what_a_fast_clock_has_stamped_counts_neither_now_nor_when_its_time_comes():
    port = WorkedPort(drops=[MONTH_SECONDS] * 3, lost_at=MONTH_SECONDS)
    past = PortHistory(devices={"a": WorkedDevice(guid="1", ports={1: port})}, cleared={"a": MONTH_SECONDS})
    assert port.drops_of_late(1000) == 0
    past.observe([], 1000)
    assert (port.drops_of_late(MONTH_SECONDS), port.lost_at, past.cleared_at("a")) == (0, 1000, 1000)
