import base64


def mad(mgmt_class=9, method=1, transaction=0):
    return (bytes([1, mgmt_class, 1, method, 0, 0, 0, 0]) + transaction.to_bytes(8)).ljust(256, b"\0")


class RestQueue:
    def __init__(self, daemon, **request):
        self.daemon = daemon
        self.path = f"/v1/mad/subscriptions/{daemon.post('/v1/mad/subscriptions', **request)['id']}"

    def state(self):
        return self.daemon.get(self.path)

    def send(self, data, **fields):
        self.daemon.post(f"{self.path}/send", mad=base64.b64encode(data).decode(), **fields)

    def receive(self, **fields):
        items = self.daemon.post(f"{self.path}/receive", **{"max": 10_000} | fields)["items"]
        return [each | {"mad": base64.b64decode(each["mad"])} for each in items]

    def close(self):
        assert self.daemon.request("DELETE", self.path).status == 204
