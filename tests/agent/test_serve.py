"""test_serve.py BUILD: `key` and `serve` of the packages' agent, as root in a guest.

The other end of each link is OpenSSL's own client.
"""

import hashlib
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.error
import urllib.request
from pathlib import Path

BUILD = Path(sys.argv.pop(1))
AGENT = BUILD / "packaged/rdmashim-agent"
KEY = Path("/etc/rdmashim/agent.key")
PING, PONG = (struct.pack("<IBBBBQ", 0, kind, 0, 0, 0, 0) for kind in (2, 3))
PATIENCE = 60


def attempt(*words, **options):
    return subprocess.run([AGENT, *words], text=True, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, timeout=PATIENCE, **options)


def get(path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.2:9477{path}", timeout=PATIENCE) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def pongs(key_line, *options):
    """Whether the agent answers a ping. Without a key, the client speaks plain TLS."""
    if key_line:
        name = hashlib.sha256(f"name of {key_line}".encode()).hexdigest()[:16]
        options += ("-psk", key_line.strip()[-64:],
                    "-psk_identity", f"rdmashim-link-1 {name} 127.0.0.2")
    with subprocess.Popen(["openssl", "s_client", "-quiet", "-connect", "127.0.0.2:9478", *options],
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
                          bufsize=0) as client:
        client.stdin.write(PING)
        assert select.select([client.stdout], [], [], PATIENCE)[0]
        answer = client.stdout.read(len(PONG))
        client.kill()
    return answer == PONG


class Serve(unittest.TestCase):
    def setUp(self):
        self.assertFalse(KEY.exists())
        self.work = Path(self.enterContext(tempfile.TemporaryDirectory()))
        if not KEY.parent.exists():
            self.addCleanup(KEY.parent.rmdir)
        self.addCleanup(KEY.unlink, missing_ok=True)
        self.addCleanup(subprocess.run, ["rm", "-rf", "/run/rdmashim-agent"], check=True)
        self.assertEqual(attempt("key", umask=0o077).returncode, 0)
        self.key = KEY.read_text()

    def start(self, *options, **variables):
        self.log = self.work / "log"
        with self.log.open("w") as log:
            self.agent = subprocess.Popen(
                ["prlimit", "--nofile=256:4096", AGENT, "serve", *options], stderr=log,
                env={"PATH": f"{BUILD}:{os.environ['PATH']}", **variables})
        self.addCleanup(self.agent.wait)
        self.addCleanup(self.agent.kill)
        self.wait_for(lambda: "listens on" in self.log.read_text())

    def wait_for(self, holds):
        end = time.monotonic() + PATIENCE
        while not holds():
            self.assertLess(time.monotonic(), end, self.log.read_text())
            self.assertIsNone(self.agent.poll(), self.log.read_text())
            time.sleep(0.1)

    def listening(self):
        lines = subprocess.check_output(["ss", "-Hltunp"], text=True).splitlines()
        return {line.split()[4] for line in lines if f"pid={self.agent.pid}," in line}

    def assert_fails(self, done, message):
        self.assertEqual(done.returncode, 125, done.stdout)
        self.assertIn(message, done.stdout)

    def test_a_key_is_private_new_each_time_and_never_replaced(self):
        self.assertRegex(self.key, r"\Ardmashim-key-1:[0-9a-f]{64}\n\Z")
        self.assertEqual(KEY.parent.stat().st_mode & 0o777, 0o755)
        self.assert_fails(attempt("key"), "is there already")
        self.assertEqual(KEY.read_text(), self.key)
        attempt("key", "a key", cwd=self.work, umask=0, check=True)
        other, = self.work.iterdir()
        self.assertEqual((other.name, other.stat().st_mode & 0o777), ("a key", 0o600))
        self.assertNotEqual(other.read_text(), self.key)
        (self.work / "link").symlink_to("target")
        self.assert_fails(attempt("key", self.work / "link"), "is there already")
        self.assertFalse((self.work / "target").exists())

    def test_it_does_not_start_with_a_key_that_is_missing_bad_or_open_to_others(self):
        def serve():
            return attempt("serve", "--listen", "127.0.0.2")

        KEY.chmod(0o640)
        self.assert_fails(serve(), "other users have access")
        KEY.chmod(0o600)
        os.chown(KEY, 1, 0)
        self.assert_fails(serve(), "other users have access")
        os.chown(KEY, 0, 0)
        KEY.write_text(self.key[:-2])
        self.assert_fails(serve(), "agent.key: line 1 does not end in 64 hexadecimal digits")
        KEY.write_text(self.key * 100)
        self.assert_fails(serve(), "agent.key")
        KEY.unlink()
        self.assert_fails(serve(), "make the first with `rdmashim-agent key`")

    def test_it_listens_only_where_it_is_told(self):
        self.assert_fails(attempt("serve"), "--listen is required")
        self.assert_fails(attempt("serve", "--listen", ""), "is no address")
        self.assert_fails(attempt("serve", "--listen", ":9478"), "is no address")
        self.assert_fails(attempt("serve", "--listen", "203.0.113.1"), "an address of this node")
        self.start("--listen", "127.0.0.2")
        self.assertEqual(self.listening(), {"127.0.0.2:9478"})
        self.assertRegex(Path(f"/proc/{self.agent.pid}/limits").read_text(), r"files +4096 ")

    def test_its_environment_stands_for_its_options(self):
        self.start(RDMASHIM_AGENT_LISTEN="127.0.0.3:99", RDMASHIM_AGENT_METRICS="127.0.0.4")
        self.assertEqual(self.listening(), {"127.0.0.3:99", "127.0.0.4:9477"})

    def test_it_talks_only_to_a_holder_of_the_key_and_counts_the_others(self):
        KEY.write_bytes(f"\ufeff{self.key.strip()} \r\n".encode())
        self.start("--listen", "127.0.0.2", "--metrics", "127.0.0.2")
        self.assertTrue(pongs(self.key))
        self.assertFalse(pongs(None))
        self.assertFalse(pongs(self.key, "-tls1_2"))
        self.assertFalse(pongs(f"rdmashim-key-1:{'0' * 64}\n"))
        status, text = get("/metrics")
        self.assertEqual(status, 200, text)
        self.assertIn("\nrdmashim_sandboxes ", text)
        self.assertIn("\nrdmashim_agent_refused_handshakes_total 3\n", text)

    def test_a_flood_of_strangers_does_not_flood_its_log(self):
        self.start("--listen", "127.0.0.2")
        began = time.monotonic()
        for _ in range(100):
            with socket.create_connection(("127.0.0.2", 9478), PATIENCE) as stranger:
                stranger.sendall(b"hello")
                stranger.recv(99)
        lines = self.log.read_text().count("refused a connection from 127")
        self.assertIn(lines, range(1, 2 + int(time.monotonic() - began) // 10))

    def test_it_follows_its_key_file_and_keeps_its_keys_while_that_is_bad(self):
        self.start("--listen", "127.0.0.2")
        attempt("key", self.work / "new", check=True)
        new = (self.work / "new").read_text()
        KEY.write_text("")
        self.wait_for(lambda: "keeps its keys" in self.log.read_text())
        self.assertEqual((pongs(self.key), pongs(new)), (True, False))
        KEY.write_text(new)
        self.wait_for(lambda: "keys are now" in self.log.read_text())
        self.assertEqual((pongs(self.key), pongs(new)), (False, True))

    def test_no_reader_of_its_pages_stalls_another(self):
        self.start("--listen", "127.0.0.2", "--metrics", "127.0.0.2")

        def send(request):
            connection = self.enterContext(socket.create_connection(("127.0.0.2", 9477), PATIENCE))
            connection.sendall(request)
            return connection

        slow = [send(b"GET /ready") for _ in range(300)]
        self.assertEqual(get("/ready?a"), (200, ""))
        self.assertEqual(get("/other")[0], 404)
        self.assertIn(b" 400 ", send(b"POST /ready HTTP/1.1\r\n\r\n").recv(99))
        self.assertEqual(send(b"GET /".ljust(8192, b"a")).recv(99), b"")
        self.assertLess(len(os.listdir(f"/proc/{self.agent.pid}/fd")), 40)
        self.assertEqual(slow[-1].recv(99), b"")

    def test_scrapes_that_overlap_share_one_run_and_one_that_fails_says_why(self):
        command = self.work / "rdmashim"
        command.write_text(f"#!/bin/sh\necho >>{self.work}/runs\n"
                           f"until [ -e {self.work}/go ]; do sleep 0.1; done\n"
                           "echo broken >&2; exit 2\n")
        command.chmod(0o755)
        self.start("--listen", "127.0.0.2", "--metrics", "127.0.0.2",
                   PATH=f"{self.work}:{os.environ['PATH']}")
        scrapes = [self.enterContext(socket.create_connection(("127.0.0.2", 9477), PATIENCE))
                   for _ in range(5)]
        for scrape in scrapes:
            scrape.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        self.assertEqual(get("/ready")[0], 200)
        (self.work / "go").touch()
        for scrape in scrapes:
            self.assertRegex(scrape.recv(999), b"(?s)^HTTP/1.1 503 .*broken")
        self.assertEqual((self.work / "runs").read_text(), "\n")


if __name__ == "__main__":
    unittest.main()
