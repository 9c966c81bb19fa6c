"""What `run` says and pushes while its server is still running."""

import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.caches.kit import GEMM, OTHER_GEMM, TOOL, new_pod, run, tool
from tests.support.program import eventually, start

# Compiles one kernel, listens once there is a file named `loaded`, and compiles another on POST.
SERVER = f"""
import http.server, os, subprocess, sys, time
compile = lambda kernel: subprocess.run([sys.executable, "-c", {TOOL!r}, kernel], check=True)
compile({GEMM!r})
open("compiled", "w").close()
while not os.path.exists("loaded"):
    time.sleep(0.01)
class Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        compile({OTHER_GEMM!r})
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
APP = "chat", "--registry", "registry"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


@contextmanager
def server(port, *options, env=None, program=SERVER):
    flags = *APP, "--push", "--metrics", "metrics.prom", *options
    command = "--", sys.executable, "-c", program, port
    with start("-m", "kernelpkg", "run", *flags, *command, env=env) as process:
        try:
            eventually(Path("compiled").exists)
            yield process
        finally:
            process.terminate()


def metrics():
    families = text_string_to_metric_families(Path("metrics.prom").read_text())
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def line_with(text, process):
    return next(line for line in process.stderr if text in line)


def test_a_server_is_judged_and_pushed_when_its_health_url_answers(port):
    proxy = {"http_proxy": "http://127.0.0.1:1"}
    with server(port, "--health-url", f"http://127.0.0.1:{port}/", env=proxy) as process:
        assert metrics()["kernelpkg_start_settled",] == 0 and not Path("registry").exists()
        Path("loaded").touch()
        assert "(its health URL answers): not warm: deepgemm" in line_with("settled after", process)
        assert line_with("pushed", process) == "pushed chat==1\n" and process.poll() is None
        found = metrics()
        assert found["kernelpkg_start_settled",] == 1 and found["kernelpkg_start_warm",] == 0
        assert found["kernelpkg_work_items", "deepgemm", "compiled"] == 1
        assert run(*APP, *tool(GEMM), env=new_pod("next"))[0]["warm"]


@pytest.mark.slow
def test_a_server_that_is_stopped_before_it_is_healthy_pushes_nothing(port):
    with server(port, "--health-url", f"http://127.0.0.1:{port}/"):
        pass
    assert not Path("registry").exists() and metrics()["kernelpkg_start_settled",] == 0


@pytest.mark.slow
def test_with_no_url_a_quiet_server_has_settled_and_later_work_is_pushed_too(port):
    Path("loaded").touch()
    with server(port, env={"KERNELPKG_SETTLE_TIME": "2"}) as process:
        assert "(2 s with no work): not warm: deepgemm" in line_with("settled after", process)
        assert line_with("pushed", process) == "pushed chat==1\n"
        with socket.create_connection(("127.0.0.1", port)) as request:
            request.sendall(b"POST / HTTP/1.0\r\n\r\n")
        assert line_with("pushed", process) == "pushed chat==2\n"
    assert run(*APP, *tool(GEMM, OTHER_GEMM), env=new_pod("next"))[0]["warm"]


@pytest.mark.slow
def test_a_start_has_not_settled_while_a_compiler_runs(port):
    program = """if True:
        import os, subprocess, time
        os.mkfifo("k.c")
        compiler = subprocess.Popen(["gcc", "-c", "k.c"])
        open("compiled", "w").close()
        time.sleep(3)
        open("fed", "w").close()
        open("k.c", "w").close()
        time.sleep(600)
    """
    with server(port, env={"KERNELPKG_SETTLE_TIME": "1"}, program=program) as process:
        assert "not warm: gcc" in line_with("settled after", process) and Path("fed").exists()


@pytest.mark.slow
def test_a_health_url_that_never_answers_is_named(port):
    Path("loaded").touch()
    url = "--health-url", f"http://127.0.0.1:{port}/mistyped"
    program = f"import signal; signal.alarm(20)\n{SERVER}"
    with server(port, *url, env={"KERNELPKG_SETTLE_TIME": "0.3"}, program=program) as process:
        assert "404" in line_with("has not settled", process)
