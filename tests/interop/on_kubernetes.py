"""docs/kubernetes.md, on Kubernetes with containerd. Each namespace is a tenant."""

import json
import re
import shlex

import image
import software
from cluster import ESCAPES, HERE, IS_STOPPED, EngineTest

PINGPONG = "ibv_rc_pingpong -g 1 -p"
ESCAPE = "escapee_static /shared/socket"
TENANTS = {"namespace.physics.toml": "rdma.limits.qps = 1\naudit.file = '/run/log/audit'",
           "namespace.biology.toml": "rdma.peers = 'host:node[1-2]'",
           "namespace.broken.toml": "rdma.peer = 'self'"}


def container(name, script="exec sleep 100000", device=False, **fields):
    return {"name": name, "image": "perftest", "imagePullPolicy": "Never",
            "command": ["sh", "-c", script],
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
            **({"resources": {"limits": {"rdma/hca": 1}}} if device else {}), **fields}


def pod(namespace, name, *containers, annotations=None, **fields):
    """On node2, which has no control plane to run. A field that is None is left out."""
    spec = {"runtimeClassName": "rdmashim", "nodeName": "node2", "containers": containers,
            "terminationGracePeriodSeconds": 0, "volumes": [{"name": "shared", "emptyDir": {}}],
            **fields}
    return {"apiVersion": "v1", "kind": "Pod",
            "spec": {key: value for key, value in spec.items() if value is not None},
            "metadata": {"namespace": namespace, "name": name, "annotations": annotations}}


def job(namespace, name, pods):
    spec = pod(namespace, name, container("worker"), restartPolicy="Never")["spec"]
    return {"apiVersion": "batch/v1", "kind": "Job",
            "metadata": {"namespace": namespace, "name": name},
            "spec": {"parallelism": pods, "template": {"spec": spec}}}


def pod_with_every_kind(namespace, **fields):
    """Its sidecar gives a device fd to whoever asks."""
    giver = container("sidecar", "exec escapee give /shared/socket", True, restartPolicy="Always")
    init = container("init", f"until [ -e /shared/socket ]; do sleep 1; done; {ESCAPE}")
    return pod(namespace, "kinds", container("main", f"exec {PINGPONG} 7000", True),
               container("plain"), initContainers=[giver, init], **fields)


class Kubernetes(EngineTest):
    debian_packages = ("containerd", "containernetworking-plugins", "python3-grpcio")
    conda_packages = ("kubernetes-server=1.31", "kubernetes-node=1.31", "kubernetes-client=1.31",
                      "etcd")

    @classmethod
    def setUpClass(cls):
        # As installer.Dockerfile says. With its command, it is the pause image too.
        root = cls.files / "installer"
        software.make_busybox_root(root)
        image.call("dpkg-deb", "-x", *cls.files.glob("*.deb"), root / "package")
        software.save_image(root, "rdmashim-installer:latest", cls.files / "installer.tar")
        image.call("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                   "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=node1", "-keyout", "key.pem",
                   "-out", "certificate.pem", cwd=cls.files)
        super().setUpClass()

    @classmethod
    def start_engine(cls):
        cls.node = cls.nodes[1]
        cls.started = set()  # of the pods that checks share, as each takes long to start
        cls.examples = HERE.parent.parent / "examples/kubernetes"
        cls.run_on_each("bash $here/kubernetes.sh", 600)
        cls.kubectl(f"apply -f {cls.examples}/install.yaml -f {cls.examples}/admission.yaml")
        cls.on_each(lambda node: node.wait_for(
            "cd /etc/containerd; grep rdmashim-runtime config.toml && ! ls *.unread", 300))
        cls.hosts = "\n".join(cls.run_on_each("rdmashim addresses"))
        cls.create(*({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
                     for name in ("physics", "biology", "broken")))
        cls.configure({**TENANTS, "hosts": cls.hosts})
        cls.on_each(lambda node: node.wait_for("ls /etc/rdmashim/tenants/namespace/physics.toml"))
        cls.kubectl("wait node --all '--for=jsonpath={.status.allocatable.rdma/hca}=20'")

    @classmethod
    def kubectl(cls, arguments):
        return cls.node.run(f"kubectl {arguments}", 300)

    @classmethod
    def attempt_to_create(cls, *items):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return cls.node.attempt(f"kubectl create --validate=false -f - <<<{shlex.quote(listed)}")

    @classmethod
    def create(cls, *items):
        status, text = cls.attempt_to_create(*items)
        assert status == 0, text

    @classmethod
    def configure(cls, data):
        cls.kubectl("-n rdmashim-system patch configmap rdmashim -p "
                    + shlex.quote(json.dumps({"data": data})))

    def await_ready(self, namespace, which="--all"):
        self.kubectl(f"-n {namespace} wait pod {which} --for=condition=Ready --timeout=240s")

    def execute(self, namespace, target, command):
        # Over WebSockets, kubectl discards output that comes before it has set its streams up.
        return self.node.attempt("KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false "
                                 f"kubectl -n {namespace} exec {target} -- {command}")

    def await_event(self, namespace, name, message):
        self.node.wait_for(f"kubectl -n {namespace} describe pod {name} | grep '{message}'")

    def need_kinds_pod(self):
        """physics/kinds, which claims to be biology's. Its main container holds the one QP."""
        if "kinds" in self.started:
            return
        forged = {f"io.kubernetes.{key}": "biology" for key in (
            "cri.sandbox-namespace", "pod.namespace", "cri.sandbox-id")}
        self.create(pod_with_every_kind("physics", annotations=forged))
        self.await_ready("physics", "kinds")
        self.node.wait_for("rdmashim status | grep 'qps  *1 of 1'")
        self.started.add("kinds")

    def need_perftest_pods(self):
        """Returns the sandbox of biology's perftest pod on each node."""
        if "perftest" not in self.started:
            self.kubectl(f"-n biology apply -f {self.examples}/perftest.yaml")
            self.on_each(
                lambda node: node.wait_for("rdmashim status | grep 'container perftest'", 240))
            self.await_ready("biology", "-l app=perftest")
            self.started.add("perftest")
        return [node.sandbox(namespace="biology", container="perftest") for node in self.nodes]

    def need_stopped_pod(self):
        """broken/stopped, which its namespace's bad file keeps from starting."""
        if "stopped" in self.started:
            return
        self.need_broken_file(True)
        self.create(pod("broken", "stopped", container("main")))
        self.await_event("broken", "stopped", "tenants/namespace/broken.toml:1")
        self.started.add("stopped")

    def need_broken_file(self, wanted):
        """Changes the ConfigMap unless the nodes are as wanted, and waits until they are."""
        as_wanted = f"test {'' if wanted else '!'} -e /etc/rdmashim/tenants/namespace/broken.toml"
        if any(node.attempt(as_wanted).status != 0 for node in self.nodes):
            key = "namespace.broken.toml"
            self.configure({key: TENANTS[key] if wanted else None})
            self.on_each(lambda node: node.wait_for(as_wanted))

    def delete_all(self):
        """For the end of a check that spoils a shared pod."""
        self.started.clear()
        self.node.run("for name in physics biology broken kube-system; do "
                      "kubectl -n $name delete daemonset,job,pod --all --wait=false; done")
        self.on_each(lambda node: node.await_no_traces())

    def test_admission_refuses_a_pod_that_would_run_unconfined(self):
        for fields, message in (({"runtimeClassName": None}, "would run unconfined"),
                                ({"hostPID": True}, "with hostPID"),
                                ({"volumes": [{"name": "shared", "hostPath": {"path": "/etc"}}]},
                                 "hostPath volume")):
            refused = pod("physics", "open", container("main"), **fields)
            self.assert_fails(self.attempt_to_create(refused), message)

    def test_a_system_pod_is_exempt_and_there_every_container_escapes(self):
        self.create(pod_with_every_kind("kube-system", runtimeClassName=None))
        self.await_ready("kube-system")
        self.assertEqual(self.kubectl("-n kube-system logs kinds -c init"),
                         "open: ENOENT, sent fd: works")
        self.assertEqual(self.execute("kube-system", "kinds -c main", ESCAPE).text.strip(), ESCAPES)
        self.kubectl("-n kube-system delete pod kinds")

    def test_every_container_of_a_pod_has_the_filter(self):
        self.need_kinds_pod()
        self.assertRegex(self.kubectl("-n physics logs kinds -c init"), IS_STOPPED)
        for name in ("main", "plain", "sidecar"):
            self.assertRegex(self.execute("physics", f"kinds -c {name}", ESCAPE).text, IS_STOPPED)
        patch = {"spec": {"ephemeralContainers": [container("debugger", ESCAPE)]}}
        self.kubectl("-n physics replace --raw /api/v1/namespaces/physics/pods/kinds/"
                     "ephemeralcontainers -f - <<<" + shlex.quote(json.dumps(
                         self.with_spec("physics", "kinds", patch["spec"]))))
        self.assertRegex(
            self.node.wait_for("kubectl -n physics logs kinds -c debugger | grep open"), IS_STOPPED)

    def with_spec(self, namespace, name, fields):
        found = json.loads(self.kubectl(f"-n {namespace} get pod {name} -o json"))
        del found["metadata"]["resourceVersion"]
        found["spec"].update(fields)
        return found

    def test_a_pod_is_one_sandbox_with_its_namespaces_quota_whatever_it_forges(self):
        self.need_kinds_pod()
        self.assert_fails(self.execute("physics", "kinds -c sidecar", f"{PINGPONG} 7001"),
                          "rdma.limits.qps")
        sandbox = self.node.sandbox(pod="kinds")
        self.assertEqual([sandbox[key] for key in ("namespace", "pod", "container")],
                         ["physics", "kinds", "main,plain,sidecar"])
        self.assertEqual(sandbox["layers"][0]["file"],
                         "/etc/rdmashim/tenants/namespace/physics.toml")
        self.assertRegex(self.node.run("rdmashim status --prometheus"),
                         r'rdmashim_used\{.*namespace="physics",pod="kinds".*"pds"\} 1\n')
        record = json.loads(self.node.run("grep limits.qps /run/log/audit"))
        self.assertEqual([record[key] for key in ("namespace", "pod", "container")],
                         ["physics", "kinds", "sidecar"])

    def test_a_pods_broker_is_in_its_cgroup(self):
        self.need_kinds_pod()
        sandbox = self.node.sandbox(pod="kinds")
        broker, pause = self.node.run(
            f"cat /proc/{{{sandbox['broker_pid']},{sandbox['pid']}}}/cgroup").split()
        pod_cgroup = re.match(r"0::/kubepods/.*pod[-0-9a-f]+/", pause)[0]
        self.assertTrue(broker.startswith(pod_cgroup), broker)

    def test_a_container_that_restarts_joins_its_pod_again(self):
        self.need_kinds_pod()
        before = self.node.sandbox(pod="kinds")["sandbox"]
        self.node.run("pkill -9 -x ibv_rc_pingpong")
        self.node.wait_for("rdmashim status | grep 'qps  *0 of 1'")
        self.node.wait_for("rdmashim status | grep 'qps  *1 of 1'")
        self.assertEqual(self.node.sandbox(pod="kinds")["sandbox"], before)

    def test_a_dead_broker_is_reported_and_exec_gets_in_without_devices(self):
        self.need_kinds_pod()
        self.addCleanup(self.delete_all)
        self.node.kill_broker(pod="kinds")
        self.node.run("rdmashim status --prometheus | grep 'broker_dead.*pod=\"kinds\"'")
        self.assertEqual(self.execute("physics", "kinds -c main", "escapee_static"),
                         (0, "open: EACCES\n"))
        self.assert_fails(self.execute("physics", "kinds -c main", "ibv_devinfo"), "broker")

    def test_a_bad_tenant_file_and_a_privileged_pod_stop_with_the_reason(self):
        self.create(pod("physics", "privileged",
                        container("main", securityContext={"privileged": True})))
        self.addCleanup(self.kubectl, "-n physics delete pod privileged")
        self.need_stopped_pod()
        self.await_event("physics", "privileged", "do not run it privileged")
        self.assertEqual(self.node.doctor()["site_files"]["state"], "fail")

    def test_perftest_runs_between_two_nodes_while_another_tenants_file_is_bad(self):
        self.need_stopped_pod()
        client, server = self.need_perftest_pods()
        self.assertEqual(server["policy_file"], "/etc/rdmashim/policies/perftest.toml")
        perftest = "ib_write_bw -x 1 -F -n 20"
        self.node.run(f"daemon server kubectl -n biology exec {server['pod']} -- {perftest}")
        self.node.wait_for("ss -ltn | grep :18515")
        before = self.node.received_packets()
        self.assert_transferred(
            self.execute("biology", client["pod"], f"{perftest} {self.node.address}").text)
        self.assertGreater(self.node.received_packets() - before, 1000)

    def test_a_namespace_and_a_job_each_select_their_pods(self):
        """rdmashim asks `ctr` for the label by which Kubernetes marks a Job's pods."""
        _, perftest = self.need_perftest_pods()
        self.create(job("biology", "train", 2), job("physics", "train", 1))
        self.node.wait_for("[ $(rdmashim status | grep -c 'container worker') = 3 ]", 240)
        sandboxes = self.node.status()["sandboxes"]
        biology, physics = ([one for one in sandboxes
                             if (one["namespace"], one.get("container")) == (name, "worker")]
                            for name in ("biology", "physics"))
        self.assertEqual((len(biology), len(physics)), (2, 1))
        self.assert_selects(self.node, {
            "job:biology/train": biology, "job:physics/train": physics,
            "namespace:biology": [*biology, perftest]})

    def test_a_running_transfer_is_listed_and_cut(self):
        pods = [sandbox["pod"] for sandbox in self.need_perftest_pods()]
        self.addCleanup(self.delete_all)
        self.start_transfer(*(f"kubectl -n biology exec {name} --" for name in pods))
        self.assert_is_listed_and_cut(f"pod:biology/{pods[0]}", namespace="biology", pod=pods[0],
                                      container="perftest", peer_name="node2")
        self.assertIn("no cut is left", self.nodes[0].run(f"rdmashim uncut pod:biology/{pods[0]}"))

    def test_a_key_that_leaves_the_configmap_leaves_the_nodes(self):
        self.need_broken_file(True)
        self.need_broken_file(False)

    def test_doctor_says_what_would_run_unconfined(self):
        self.need_broken_file(False)
        checks = self.node.doctor()
        self.assertEqual([checks[name]["state"] for name in ("site_files", "containerd")],
                         ["ok", "ok"])
        self.assertIn("handler runc runs unconfined", checks["admission"]["text"])
