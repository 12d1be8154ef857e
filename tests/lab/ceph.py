"""A Ceph cluster on a hypervisor's loopback, with one monitor and one in-memory OSD."""

import uuid

from .hypervisor import Hypervisor
from .project import require_artifact

MONITOR = {"name": "127.0.0.1", "port": 6789}
_STATE_DIRECTORY = "/var/lib/libvirt/ceph"
_CONFIG_PATH = f"{_STATE_DIRECTORY}/ceph.conf"


class CephCluster:
    """Has the RBD pool `vms` and the user `admin`, and terminates with `hypervisor`.

    Its binaries link to the system's libraries, so `hypervisor` must run the system's libvirt.
    """

    def __init__(self, hypervisor: Hypervisor) -> None:
        self._hypervisor = hypervisor
        self._root = require_artifact("build/ceph.done", "ceph").with_suffix("")
        self._libraries = next(self._root.glob("usr/lib/*/rados-classes")).parent
        fsid, keyring = uuid.uuid4(), f"{_STATE_DIRECTORY}/keyring"
        settings = {
            "fsid": fsid,
            "mon_host": f"v1:{MONITOR['name']}:{MONITOR['port']}",
            "public_addr": MONITOR["name"],
            "ms_bind_msgr2": "false",
            "keyring": keyring,
            "run_dir": _STATE_DIRECTORY,
            "log_file": f"{_STATE_DIRECTORY}/$name.log",
            "mon_cluster_log_file": f"{_STATE_DIRECTORY}/cluster.log",
            "mon_data": f"{_STATE_DIRECTORY}/mon",
            "mon_data_avail_crit": 0,
            "osd_data": f"{_STATE_DIRECTORY}/osd",
            "osd_objectstore": "memstore",
            "osd_pool_default_size": 1,
            "osd_crush_chooseleaf_type": 0,
            "osd_class_dir": self._libraries / "rados-classes",
            "erasure_code_dir": self._libraries / "ceph/erasure-code",
            "plugin_dir": self._libraries / "ceph",
        }
        hypervisor.get_path(f"{_STATE_DIRECTORY}/osd").mkdir(parents=True)
        lines = [f"{name} = {value}\n" for name, value in settings.items()]
        hypervisor.get_path(_CONFIG_PATH).write_text("[global]\n" + "".join(lines))

        self.run_program("ceph-authtool", "--create-keyring", keyring)
        capabilities = ("--cap", "mon", "allow *", "--cap", "osd", "allow *")
        for name in "mon.", "osd.0", "client.admin":
            self.run_program("ceph-authtool", keyring, "--gen-key", "--name", name, *capabilities)
        self.key = self.run_program("ceph-authtool", keyring, "--print-key").strip()
        """The key of `admin`, in base64."""
        monitor_map = f"{_STATE_DIRECTORY}/monmap"
        address = ("--addv", "a", f"[{settings['mon_host']}]")
        self.run_program("monmaptool", "--create", f"--fsid={fsid}", *address, monitor_map)
        self.run_program("ceph-mon", "--id=a", "--mkfs", "--monmap", monitor_map)
        self._start_daemon("ceph-mon", "--id=a")
        osd_id = str(uuid.uuid4())
        self.run_program("ceph", "osd", "create", osd_id)
        self.run_program("ceph-osd", "--id=0", "--mkfs", "--osd-uuid", osd_id)
        self._start_daemon("ceph-osd", "--id=0")
        self.run_program("ceph", "osd", "pool", "create", "vms", "1")
        self.run_program("rbd", "pool", "init", "vms")

    def run_program(self, program: str, *args: str) -> str:
        return self._hypervisor.run_command(*self._build_command(program), *args)

    def read_image(self, name: str) -> bytes:
        exported = self._hypervisor.get_path(f"{_STATE_DIRECTORY}/exported")
        exported.unlink(missing_ok=True)
        self.run_program(
            "rbd", "export", "--no-progress", f"vms/{name}", f"{_STATE_DIRECTORY}/exported"
        )
        return exported.read_bytes()

    def _start_daemon(self, program: str, *args: str) -> None:
        detach = ("sh", "-c", 'setsid -f "$@" >/dev/null 2>&1', "sh")
        self._hypervisor.run_command(*detach, *self._build_command(program), "--foreground", *args)

    def _build_command(self, program: str) -> list[str]:
        directories = [self._libraries, self._libraries / "ceph"]
        directories.append(self._root / "lib" / self._libraries.name)
        return [
            "env",
            f"CEPH_CONF={_CONFIG_PATH}",
            f"LD_LIBRARY_PATH={':'.join(map(str, directories))}",
            f"PYTHONPATH={self._root}/usr/lib/python3/dist-packages",
            f"{self._root}/usr/bin/{program}",
        ]
