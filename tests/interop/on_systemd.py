"""docs/packages.md with apt, rpm, sshd and a configless Slurm, and programs in hardened units."""

import shlex

from cluster import HERE, EngineTest

# Whether a process is under a filter, and whether it has the device.
PROBE = "grep -c ^Seccomp:.2 /proc/self/status; ibv_devinfo -d rxe0 2>&1 | grep -c PORT_ACTIVE; :"
NATIVE, CONFINED, WITHOUT_DEVICES = "0\n1", "1\n1", "1\n0"
AS_ANN = "cd /home/ann; setpriv --reuid=ann --regid=ann --init-groups"
STACKS = "/etc/pam.d/sshd /etc/pam.d/su-l"
PLUGIN = "/usr/lib/rdmashim/spank_rdmashim.so"
FINISH = "/usr/lib/rdmashim/removed/finish"
# Debian has no RPM database, so rpm finds no glibc in its own.
RPM = "rpm --dbpath /run/rpm --nodeps"
APT = "apt-get -qy -o Dpkg::Use-Pty=0"
# To install or upgrade, and to remove.
MANAGERS = {"deb": (f"{APT} --reinstall install $files/rdmashim_*.deb", f"{APT} remove rdmashim"),
            "rpm": (f"{RPM} --reinstall $files/rdmashim-*.rpm", f"{RPM} -e rdmashim")}
# What logins, jobs and restarts leave on any node.
COME_AND_GO = (r"user[-@.]", r"slurmstepd", r"session-", r"^file /etc/(controller|ld.so.cache)",
               r"^process \d+ (systemd|\(sd-pam\))$")

SPAWN = """
import ctypes, os, sys
def strings(*words): return (ctypes.c_char_p * (len(words) + 1))(*words, None)
words, child = strings(b"/usr/bin/ibv_devinfo", b"-d", b"rxe0"), ctypes.c_int()
spawn = getattr(ctypes.CDLL(None), sys.argv[1])
assert spawn(ctypes.byref(child), words[0], None, None, words, strings(b"A=1")) == 0
os.waitid(os.P_PIDFD, child.value, os.WEXITED)
"""
# Takes on a Landlock ruleset that lets no file be read, and tries one.
DENIED_BY_LANDLOCK = """
import ctypes
libc = ctypes.CDLL(None)
ruleset = libc.syscall(444, ctypes.byref(ctypes.c_uint64(4)), 8, 0)
assert libc.syscall(446, ruleset, 0) == 0 and libc.open(b"/etc/issue", 0) < 0
"""


class Systemd(EngineTest):
    systems = ("debian-13",)
    debian_packages = ("slurmctld", "slurmd", "slurm-client", "munge", "openssh-server",
                       "openssh-client", "rpm", "auditd")
    package_formats = ("DEB", "RPM")
    cores = (1,)

    @classmethod
    def start_engine(cls):
        cls.node.run("bash $here/systemd.sh", 400)
        cls.await_idle()

    @classmethod
    def resume_engine(cls):
        cls.await_idle()

    @classmethod
    def await_idle(cls):
        cls.node.wait_for("sinfo -h -o %T | grep -x idle")

    def tearDown(self):
        self.node.run("scancel -u ann")
        self.await_idle()
        self.name_modules(False)
        self.node.run(f"dpkg -P rdmashim; ! {RPM} -q rdmashim || {RPM} -e rdmashim; "
                      f"[ ! -e {FINISH} ] || {FINISH}; rm -rf /etc/rdmashim")

    def restart_slurm(self):
        self.node.run("systemctl restart slurmctld; systemctl restart slurmd")
        self.await_idle()

    def name_modules(self, named):
        if named:
            self.node.run("cp $examples/slurm/plugstack.conf /etc/controller; "
                          f"tee -a {STACKS} <$examples/slurm/pam.conf")
        elif self.node.attempt("test -s /etc/controller/plugstack.conf").status == 0:
            self.node.run(": >/etc/controller/plugstack.conf; "
                          f"sed -i '/^# To add at/,/pam_rdmashim.so/d' {STACKS}")
        else:
            return
        self.restart_slurm()

    def job(self, options=""):
        return self.node.run(f"{AS_ANN} srun -Q {options} sh -c {shlex.quote(PROBE)}")

    def login(self, user):
        return self.node.attempt(f"ssh -q -i /run/key -o StrictHostKeyChecking=no "
                                 f"-o UserKnownHostsFile=/dev/null {user}@node1 "
                                 + shlex.quote(PROBE)).text.strip()

    def failures(self):
        return {name: check["text"] for name, check in self.node.doctor().items()
                if check["state"] == "fail"}

    def assert_is_confined(self):
        self.assertEqual((self.job(), self.login("ann"), self.login("root")),
                         (CONFINED, WITHOUT_DEVICES, NATIVE))
        self.assertEqual(self.failures(), {})

    def assert_is_native(self):
        self.assertEqual((self.job(), self.login("ann"), self.login("root")), (NATIVE,) * 3)
        self.assertEqual(self.node.run("su -l ann -c 'id -un'; sinfo -hR"), "ann")

    def follow_the_page(self, install, remove):
        self.assert_is_native()
        before = self.node.snapshot()
        self.node.run(install)
        self.name_modules(True)
        self.assert_is_confined()

        job = self.node.run(f"{AS_ANN} sbatch --parsable -o /dev/null --wrap 'sleep 900'")
        self.node.wait_for(f"squeue -h -s -j {job} | grep -F .batch")
        self.assert_fails(self.node.attempt(remove), f"job {job}, which `scancel {job}` ends")
        self.node.run(install)
        self.assertEqual(self.job(f"--jobid={job} --overlap"), CONFINED)
        self.node.run(f"scancel {job}")
        self.await_idle()

        said = self.node.run(remove)
        for name in ("/etc/pam.d/sshd", "/run/slurm/conf/plugstack.conf", FINISH):
            self.assertIn(name, said)
        self.assert_is_native()
        self.restart_slurm()
        self.assertEqual(self.job(), NATIVE)

        self.node.run(install)
        self.assert_is_confined()

        self.await_idle()
        self.node.run(remove)
        self.name_modules(False)
        self.assertEqual(self.node.run(FINISH), "")
        self.assert_is_native()
        self.assert_is_as_it_was(self.node, before, COME_AND_GO)

    def test_the_deb_is_installed_upgraded_removed_and_reinstalled_and_leaves_nothing(self):
        self.follow_the_page(*MANAGERS["deb"])

    def test_the_rpm_is_installed_upgraded_removed_and_reinstalled_and_leaves_nothing(self):
        self.follow_the_page(*MANAGERS["rpm"])

    def test_the_agents_unit_waits_for_its_files_and_follows_the_package(self):
        node = self.node

        def await_agent(other_than="0"):
            pid = node.wait_for("systemctl show -P MainPID rdmashim-agent | "
                                f"grep -vx -e 0 -e {other_than}")
            node.wait_for(f"ss -Hltnp | grep '192.0.2.1:9478 .*pid={pid},'")
            return pid

        before = node.snapshot()
        for install, remove in MANAGERS.values():
            node.run(f"{install}; systemctl start rdmashim-agent; rdmashim-agent key; "
                     "systemctl start rdmashim-agent")
            self.assertEqual(node.attempt("systemctl is-active rdmashim-agent").text, "inactive\n")
            page = (HERE.parents[1] / "docs/agent.md").read_text()
            node.run(page.split("```sh\n")[1].split("```")[0].replace("sudo ", ""))
            pid = await_agent()
            node.run(f"kill -9 {pid}")
            pid = await_agent(pid)
            node.run(install)
            pid = await_agent(pid)
            node.run(f"{remove}; test ! -e /proc/{pid} -a ! -e /run/rdmashim-agent")
            node.run(install)
            await_agent()
            node.run(f"{remove}; rm -r /etc/rdmashim")
            self.assert_is_as_it_was(node, before, COME_AND_GO)

    def test_a_removal_that_is_cut_short_locks_nobody_out(self):
        self.node.run("install_package")
        self.name_modules(True)
        # dpkg dies after it has deleted the files.
        self.node.run("sed -i '2i kill -9 $PPID; exit' /var/lib/dpkg/info/rdmashim.postrm; "
                      "! dpkg -r rdmashim; test ! -e /usr/bin/rdmashim")
        self.assert_is_native()
        self.node.run("sed -i 2d /var/lib/dpkg/info/rdmashim.postrm; install_package")
        self.assert_is_confined()
        self.assertEqual(self.node.run("dpkg-divert --list '*rdmashim*'; dpkg -V rdmashim"), "")

    def test_doctor_fails_where_slurm_does(self):
        self.node.run("install_package; cp $examples/slurm/plugstack.conf /etc/controller "
                      "; cp /etc/controller/plugstack.conf /run/slurm/conf")
        self.assertIn("began before", self.failures()["slurmd"])
        self.name_modules(True)
        self.assertEqual(self.failures(), {})

        self.site_file("default.toml", 'rdma.peers = ["job"]')
        self.assert_fails(self.node.attempt(f"{AS_ANN} srun true"), "/etc/rdmashim/hosts")
        self.assertEqual(set(self.failures()), {"hosts"})
        self.node.run("rdmashim addresses >/etc/rdmashim/hosts")
        self.assertEqual((self.job(), self.failures()), (CONFINED, {}))

        # The plug-in's version is one number in its file.
        year, month, patch = map(int, self.node.run("slurmd -V").split()[1].split("."))
        ours, older = (f"\\x{patch:02x}\\x{month:02x}\\x{one:02x}\\x00" for one in (year, year - 1))
        self.await_idle()
        self.node.run(f"cp {PLUGIN} /run; LC_ALL=C sed -i 's/{ours}/{older}/' {PLUGIN}")
        try:
            self.assert_fails(self.node.attempt("srun true"), "Incompatible")
            self.assertIn(f"built for Slurm {year - 1}.{month}", self.failures()["slurm"])
        finally:
            self.node.run(f"mv /run/spank_rdmashim.so {PLUGIN}")

    def in_unit(self, setting, command):
        return self.node.attempt(f"systemd-run --quiet --wait --pipe --collect -p {setting} "
                                 f"-p LimitMEMLOCK=infinity {command}")

    def test_devices_open_in_units_that_refuse_openat2(self):
        self.node.run("install_package")
        for setting in ("DynamicUser=yes", "RestrictSUIDSGID=yes"):
            calls = "python3 -c 'import ctypes; c = ctypes.CDLL(None, use_errno=True); " \
                    "c.syscall(437, 0, 0, 0, 0); print(ctypes.get_errno())'"
            self.assertEqual(self.in_unit(setting, calls).text, "38\n")  # ENOSYS
            for start in ("rdmashim run --", "-E LD_PRELOAD=librdmashim.so"):
                with self.subTest(setting=setting, start=start):
                    status, text = self.in_unit(setting, f"{start} ibv_devinfo -d rxe0")
                    self.assertEqual(status, 0, text)
                    self.assertIn("PORT_ACTIVE", text)
                    self.assertNotIn("rdmashim:", text)

    def test_a_unit_whose_proc_shows_only_processes_is_told_so(self):
        self.node.run("install_package")
        command = "rdmashim run -- ibv_devinfo -d rxe0"
        self.assert_fails(self.in_unit("ProcSubset=pid", command), "ProcSubset=all")
        self.assertIn("PORT_ACTIVE", self.in_unit("ProcSubset=all", command).text)

    def test_pidfd_spawn_keeps_the_shim(self):
        self.node.run("install_package")
        for call in ("pidfd_spawn", "pidfd_spawnp"):
            self.assertIn("PORT_ACTIVE",
                          self.node.run(f"rdmashim run -- python3 -c {shlex.quote(SPAWN)} {call}"))

    def test_an_allowed_open_is_no_denial_in_the_kernels_audit_log(self):
        self.node.run("install_package; auditctl -e 1; : >/var/log/audit/audit.log")
        self.assertIn("PORT_ACTIVE", self.node.run("LD_PRELOAD=librdmashim.so ibv_devinfo -d rxe0"))
        self.node.run(f"python3 -c {shlex.quote(DENIED_BY_LANDLOCK)}")
        denials = self.node.wait_for("grep -q /etc/issue /var/log/audit/audit.log && "
                                     "grep blockers= /var/log/audit/audit.log")
        self.assertEqual(len(denials.splitlines()), 1, denials)
