"""[rdma.set] between two guests, with stock programs, judged by what crosses the cable."""

import shlex

from capture import capture
from cluster import UCX, EngineTest
from conda import NCCL
from on_slurm_why import nccl_of
from slurm_cluster import SRUN_MPI, SlurmTest

PERFTEST = "ib_write_bw -F -s 4096 -n 20 -t 4"
TENANT = """[rdma]
qp_types = ["rc", "ud"]  # UCX needs UD
set = {{ gid = "auto", traffic_class = {} }}"""
CLASSES = {"physics": 106, "biology": 64}
USERS = {"physics": "ann", "biology": "bob"}


def in_turn(server, client):
    """For a step with a task on each node."""
    return "bash -c " + shlex.quote(
        f"if [ $SLURM_PROCID = 0 ]; then {server}; else "
        f"for try in $(seq 60); do {client} && exit; sleep 0.5; done; exit 1; fi")


class SlurmClasses(SlurmTest):
    debian_packages = {system: (*packages, "tcpdump")
                       for system, packages in SlurmTest.debian_packages.items()}
    targets = ("nccl_ring", "steady_rping")
    conda_packages = (NCCL,)

    @classmethod
    def start_engine(cls):
        cls.run_on_each("install_package")
        cls.slurm("configure", "merge slurm.conf cgroup.conf", "name_modules", "start_daemons")
        cls.await_nodes()

    def setUp(self):
        for account, traffic_class in CLASSES.items():
            self.site_file(f"tenants/account/{account}.toml", TENANT.format(traffic_class))

    def assert_carries(self, traffic_class, account, step, variables=""):
        with capture(self.node) as packets:
            self.user(f"{variables} {SRUN_MPI} -A {account} -N2 {step}", USERS[account])
        # The kernel rejects a client that comes before its server, on behalf of no tenant.
        self.assertEqual({one.traffic_class for one in packets if not one.is_rejection},
                         {traffic_class}, packets)
        self.assertEqual({one.source for one in packets}, {node.address for node in self.nodes})
        self.assertEqual({one.is_acknowledgement for one in packets}, {False, True})
        return packets.total()

    def assert_each_tenant_has_its_class(self, name, step, variables=""):
        counts = [self.assert_carries(traffic_class, account, step, variables)
                  for account, traffic_class in CLASSES.items()]
        self.figures.append(f"{name}: {sum(counts)} packets, each with its tenant's class")

    def test_perftest(self):
        command = f"{PERFTEST} -d rxe0 -b"
        step = in_turn(command, f"{command} node1")
        self.assert_each_tenant_has_its_class("perftest", step)
        self.site_file("tenants/account/physics.toml", "rdma.set.gid = 'auto'")
        self.assert_carries(0, "physics", step)

    def test_rping(self):
        command = (f'LD_PRELOAD="$LD_PRELOAD {self.build}/libsteady_rping.so" rping -C 5 '
                   "-a 192.0.2.1")
        self.assert_each_tenant_has_its_class("rping", in_turn(f"{command} -s", f"{command} -c"))

    def test_open_mpi_over_ucx(self):
        self.assert_each_tenant_has_its_class("Open MPI", "$files/mpi_allreduce",
                                              UCX.replace("UCX_IB_GID_INDEX=1", ""))

    def test_nccls_ib_transport(self):
        script = (f"exec {self.build}/nccl_ring {nccl_of(self.conda)} $SLURM_PROCID "
                  "$((4 * SLURM_JOB_ID + 10000)) 192.0.2.1 192.0.2.2")
        self.assert_each_tenant_has_its_class(
            "NCCL", f"env LD_LIBRARY_PATH={self.conda}/lib bash -c {shlex.quote(script)}",
            "ROUNDS=3 NCCL_IB_HCA=rxe0 NCCL_SOCKET_IFNAME=rd0")


class Gids(EngineTest):
    """Each case has a fixed index, with which it fails natively. The device is `rail`."""

    debian_packages = ("tcpdump",)

    @classmethod
    def start_engine(cls):
        # Otherwise rd0 answers for the rail's addresses too, and its rxe0 gets their packets.
        cls.run_on_each("install_package; modprobe -d /run/kernel -a macvlan veth; "
                        "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore")

    def setUp(self):
        self.addCleanup(self.run_on_each, "rdma link delete rail; ip link delete rail")

    def add_rail(self, node, *prefixes, kind="link rd0 type macvlan mode bridge"):
        node.run(f"ip link add rail {kind}; ip link set rail up; "
                 "rdma link add rail type rxe netdev rail; chmod 666 /dev/infiniband/uverbs*")
        for index, prefix in enumerate(prefixes, 1):
            self.add_address(node, prefix, index)

    @staticmethod
    def add_address(node, prefix, index):
        node.run(f"ip address add {prefix} dev rail {'nodad' if ':' in prefix else ''}")
        node.wait_for(f"grep '[1-9a-f]' /sys/class/infiniband/rail/ports/1/gids/{index}")

    @staticmethod
    def delete_address(node, prefix, index):
        node.run(f"ip address delete {prefix} dev rail")
        node.wait_for(f"! grep '[1-9a-f]' /sys/class/infiniband/rail/ports/1/gids/{index}")

    @staticmethod
    def launch(node, gid, script):
        node.write("/run/job.toml", f"[rdma]\ndevices = 'rail'\nset.gid = '{gid}'")
        prefix = "rdmashim run --policy /run/job.toml --" if gid else ""
        return f"setpriv --reuid=65534 {prefix} bash -c {shlex.quote(script)}"

    def serve(self, index, gid):
        server = self.nodes[1]
        server.run("daemon server " +
                   self.launch(server, gid, f"timeout 40 {PERFTEST} -d rail -x {index}"))
        server.wait_for("ss -ltn | grep :18515")

    def transfer(self, index, gid):
        self.serve(index, gid)
        result = self.node.attempt(
            self.launch(self.node, gid, f"timeout 40 {PERFTEST} -d rail -x {index} node2"))
        self.nodes[1].wait_for("! pgrep -x ib_write_bw")
        return result

    def assert_only_confined_passes(self, index, gid, sources):
        self.assertNotEqual(self.transfer(index, "").status, 0)
        with capture(self.node) as packets:
            result = self.transfer(index, gid)
        self.assertEqual(result.status, 0, result.text)
        self.assertEqual({one.source for one in packets}, sources)

    def test_two_tenants_have_their_addresses_at_5_and_7_and_ask_for_3(self):
        for number, node in enumerate(self.nodes, 1):
            self.add_rail(node, *(f"10.{index}.0.{number}/24" for index in range(1, 8)))
            self.delete_address(node, f"10.3.0.{number}/24", 3)
        for tenant in ("10.5.0", "10.7.0"):
            self.assert_only_confined_passes(3, f"{tenant}.0/24", {f"{tenant}.1", f"{tenant}.2"})

    def test_index_0_is_link_local_and_the_peer_is_beyond_a_router(self):
        near, far = self.nodes
        far.run("ip netns add router")
        self.addCleanup(far.run, "ip -n router link delete near")
        self.add_rail(near, "10.1.0.1/24")
        self.add_rail(far, "10.2.0.2/24", kind="type veth peer name far netns router")
        near.run("ip route add 10.2.0.0/24 via 10.1.0.254")
        far.run("""
            ip link add near link rd0 netns router type macvlan mode bridge
            ip -n router address add 10.1.0.254/24 dev near; ip -n router link set near up
            ip -n router address add 10.2.0.254/24 dev far; ip -n router link set far up
            nsenter --net=/run/netns/router sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
            ip route add 10.1.0.0/24 via 10.2.0.254""")
        self.assert_only_confined_passes(0, "auto", {"10.1.0.1", "10.2.0.2"})

    def test_the_nodes_list_an_ipv6_and_an_ipv4_address_in_different_orders(self):
        self.add_rail(self.nodes[0], "fd00::1/64", "10.1.0.1/24")
        self.add_rail(self.nodes[1], "10.1.0.2/24", "fd00::2/64")
        self.assert_only_confined_passes(1, "auto", {"10.1.0.1", "10.1.0.2"})

    def test_the_address_is_removed_and_added_again_between_two_connects(self):
        near, far = self.nodes
        self.add_rail(near, "10.1.0.1/24")
        self.add_rail(far, "10.1.0.2/24")
        client = f"timeout 40 {PERFTEST} -d rail -x 1 node2; echo status $?"
        twice = f"{client}; until [ -e /run/moved ]; do sleep 0.2; done; {client}; echo both"

        def connect_twice(gid):
            self.serve(1, gid)
            near.run("rm -f /run/moved /run/log/client; daemon client " +
                     self.launch(near, gid, twice))
            near.wait_for("grep ^status /run/log/client")
            far.wait_for("! pgrep -x ib_write_bw")
            self.delete_address(near, "10.1.0.1/24", 1)
            self.add_address(near, "fd00::1/64", 1)
            self.add_address(near, "10.1.0.1/24", 2)
            self.serve(1, gid)
            near.run("touch /run/moved")
            near.wait_for("grep ^both /run/log/client")
            far.wait_for("! pgrep -x ib_write_bw")
            self.delete_address(near, "10.1.0.1/24", 2)
            self.delete_address(near, "fd00::1/64", 1)
            self.add_address(near, "10.1.0.1/24", 1)
            return [line == "status 0"
                    for line in near.run("grep ^status /run/log/client").splitlines()]

        self.assertEqual(connect_twice(""), [True, False])
        with capture(near) as packets:
            self.assertEqual(connect_twice("auto"), [True, True])
        self.assertEqual({one.source for one in packets}, {"10.1.0.1", "10.1.0.2"})
