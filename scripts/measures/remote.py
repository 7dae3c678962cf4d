"""A machine with an empty cache and a full remote, which answers each request after 30 ms."""

import functools
import http.server
import tempfile
import threading
import time
from pathlib import Path

from compilefarm._storage import signing

from .ready import interleave, medians, run, table


class Slow(http.server.SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        time.sleep(0.03)
        super().do_GET()

    def log_message(self, *arguments):
        """It says nothing."""


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


def main(options):
    def measure(workload):
        with tempfile.TemporaryDirectory() as root:
            public, folder = signing.generate(f"{root}/key"), Path(root, "remote")
            signer = {"COMPILEFARM_REMOTE": folder.as_uri(), "COMPILEFARM_SIGNING_KEY": f"{root}/key"}
            run("compilefarm", workload, f"{root}/signer", **signer)
            with Server(("127.0.0.1", 0), functools.partial(Slow, directory=folder)) as server:
                threading.Thread(target=server.serve_forever, daemon=True).start()
                url = f"http://127.0.0.1:{server.server_port}"
                machines = {"cold": {}, "remote": {"COMPILEFARM_REMOTE": url, "COMPILEFARM_TRUSTED_KEYS": public}}

                def one_run(name, repeat):
                    result = run("compilefarm", workload, f"{root}/{name}{repeat}", **machines[name])
                    assert (result["routes"] == ["cached"]) == (name == "remote"), result
                    return result

                cold, remote = medians(
                    interleave(list(machines), workload, options.repeats, bool, one_run), "ready"
                ).values()
                server.shutdown()
        return [f"{cold:.2f} s", f"{remote:.2f} s"], [cold / remote]

    table(["cold", "from the remote", "speed over cold"], measure, options.workloads or ["likelihoods", "slices"])
