"""The server behind `kubectl rdmashim`, with a real agent and broker, as root in the guest.

The argument is the folder of the built programs. This test stands in for the API server and for
kubectl. `./dev interop kubernetes-identity` has the real ones.
"""

import contextlib
import ctypes
import http.client
import http.server
import json
import os
import ssl
import subprocess
import sys
import threading
import time
import unittest
from pathlib import Path

from namespace_cluster import PATIENCE_SECONDS, Cluster

BUILD = Path(sys.argv.pop(1))
API = "/apis/commands.rdmashim/v1"
CLONE_NEWNET = 0x40000000
# It keeps the plug-in's last request, and fails.
KUBECTL = """#!/bin/sh
for word; do case $word in --filename=*) cat "${word#*=}" >"$0.body" ;; esac; done
echo "$@" >"$0.words"
[ "$(wc -c <"$0.body")" -lt 8 ] && cat "$0.body"
"""


class ApiServer(http.server.BaseHTTPRequestHandler):
    objects = {}

    def do_GET(self):
        body = json.dumps(self.objects[self.path.partition("?")[0].rpartition("/")[2]]).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class CommandsServer(unittest.TestCase):
    @classmethod
    def certify(cls, name, subject, *options):
        subprocess.run(["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                        "ec_paramgen_curve:P-256", "-nodes", "-subj", f"/CN={subject}", "-keyout",
                        f"{name}.key", "-out", f"{name}.crt", *options], check=True,
                       stderr=subprocess.DEVNULL)

    @classmethod
    def setUpClass(cls):
        cluster = cls.enterClassContext(Cluster(BUILD))
        cluster.boot(1)
        cls.node, = cluster.nodes
        cls.node.hold(BUILD / "rdmashim", "run", "--", "sh", "-c", "echo; read -r _")
        cls.enterClassContext(contextlib.chdir(cluster.folder))
        with open(f"/proc/{cluster.login.pid}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), CLONE_NEWNET) == 0
        cls.certify("tls", "server", "-addext", "subjectAltName=IP:127.0.0.1")
        cls.certify("ca", "ca")
        cls.certify("forged", "proxy")
        for name in ("proxy", "ann"):
            cls.certify(name, name, "-CA", "ca.crt", "-CAkey", "ca.key")
        Path("kubectl").write_text(KUBECTL)
        Path("kubectl").chmod(0o755)

        address = {"type": "InternalIP", "address": cls.node.address}
        ApiServer.objects = {
            "extension-apiserver-authentication": {"data": {
                "requestheader-client-ca-file": Path("ca.crt").read_text(),
                "requestheader-allowed-names": '["proxy"]',
                "requestheader-username-headers": '["X-Remote-User"]'}},
            "nodes": {"metadata": {}, "items": [
                {"metadata": {"name": "node1"}, "status": {"addresses": [address]}}]},
            "pods": {"metadata": {}, "items": [
                {"metadata": {"name": "a"}, "status": {"hostIP": cls.node.address},
                 "spec": {"nodeName": "node1", "runtimeClassName": "rdmashim"}}]}}
        api = http.server.ThreadingHTTPServer(("127.0.0.1", 6443), ApiServer)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("tls.crt", "tls.key")
        api.socket = context.wrap_socket(api.socket, server_side=True)
        threading.Thread(target=api.serve_forever, daemon=True).start()

        account = "/run/secrets/kubernetes.io/serviceaccount"
        cluster.login.run("install", "-D", cluster.folder / "tls.crt", f"{account}/ca.crt")
        server = cluster.start(cluster.login.enter(
            BUILD / "rdmashim-agent", "--api-host=127.0.0.1", "--api-port=6443", "commands",
            "--port=9444", f"--certificate={cluster.folder}", "--key=/etc/rdmashim/agent.key"))
        deadline = time.monotonic() + PATIENCE_SECONDS
        while cls.call("GET", API) is None:
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)

    @staticmethod
    def connect(certificate="proxy"):
        context = ssl.create_default_context(cafile="tls.crt")
        if certificate:
            context.load_cert_chain(f"{certificate}.crt", f"{certificate}.key")
        return http.client.HTTPSConnection("127.0.0.1", 9444, context=context,
                                           timeout=PATIENCE_SECONDS)

    @classmethod
    def call(cls, method, path, body=None, certificate="proxy"):
        """The body of an answer that is OK, the status of another, or None without one."""
        with contextlib.closing(cls.connect(certificate)) as link, contextlib.suppress(OSError):
            link.request(method, path, body, {"X-Remote-User": "olga"})
            response = link.getresponse()
            return response.read() if response.status == 200 else response.status

    def plugin(self, *words):
        return subprocess.run([BUILD / "kubectl-rdmashim", *words], capture_output=True, text=True,
                              env={"PATH": f"{os.getcwd()}:/usr/bin:/bin"})

    def body_of(self, *words):
        self.plugin(*words)
        return Path("kubectl.body").read_bytes()

    def sandbox(self):
        status = self.node.run(BUILD / "rdmashim", "status", "--json")
        return json.loads(status.stdout)["sandboxes"][0]

    def test_only_the_api_servers_certificate_is_served(self):
        self.assertIn(b"APIResourceList", self.call("GET", API))
        answers = [self.call("GET", API, certificate=name) for name in ("ann", "forged", "")]
        self.assertEqual(answers, [403, None, None])

    def test_the_paths_namespace_bounds_a_query_whatever_its_body_says(self):
        sandbox = self.sandbox()["sandbox"]
        for words in (["-A"], [sandbox, "-A"]):
            body = self.body_of("status", *words)
            self.assertIn(sandbox.encode(), self.call("POST", f"{API}/queries", iter([body])))
            answer = self.call("POST", f"{API}/namespaces/red/queries", body)
            self.assertIn(b"node1", answer)
            self.assertNotIn(sandbox.encode(), answer)

    def test_a_change_is_taken_only_at_the_path_that_is_in_no_namespace(self):
        body = self.body_of("cut", self.sandbox()["sandbox"], "-A")
        for path in ("queries", "namespaces/red/queries"):
            self.assertIn(b"a query changes nothing", self.call("POST", f"{API}/{path}", body))
        for path in ("namespaces/red/changes", "namespaces/red/queries/../../../changes"):
            self.assertIn(self.call("POST", f"{API}/{path}", body), (404, None))
        self.assertEqual(self.sandbox()["changes"], [])
        self.call("POST", f"{API}/changes", body)
        self.assertEqual([one["asked_by"] for one in self.sandbox()["changes"]],
                         ["Kubernetes user olga"])

    def test_a_tenant_that_is_slow_holds_up_no_other(self):
        body = self.body_of("status", "-A")
        slow = f"{API}/namespaces/slow/queries"
        deadline = time.monotonic() + PATIENCE_SECONDS
        while b"4 commands under way" not in self.call("POST", slow):
            self.assertLess(time.monotonic(), deadline)
            for _ in range(4):
                link = self.enterContext(contextlib.closing(self.connect()))
                link.request("POST", slow, headers={"Content-Length": 9})
        for path in ("queries", "namespaces/red/queries"):
            self.assertIn(b"node1", self.call("POST", f"{API}/{path}", body))

    def test_the_plug_in_passes_options_on_and_tells_what_a_failure_may_have_done(self):
        done = self.plugin("status", "pod:red/a", "--context", "b", "--as=c")
        self.assertEqual(done.returncode, 125)
        self.assertIn(f"--context=b --as=c create --raw={API}/namespaces/red/queries ",
                      Path("kubectl.words").read_text())
        done = self.plugin("cut", "pod:a", "-n", "red")
        self.assertIn(b"pod:red/a", Path("kubectl.body").read_bytes())
        self.assertEqual(done.returncode, 1)
        self.assertIn("sandboxes may have changed", done.stderr)


unittest.main()
