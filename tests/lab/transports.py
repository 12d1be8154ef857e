"""sshd, TCP, SASL and TLS on a hypervisor's loopback. They terminate with the hypervisor."""

import shutil
from pathlib import Path

from .hypervisor import Hypervisor
from .process import run_command, wait_until

SSH_PORT = 2222
TCP_PORT = 16509
TLS_PORT = 16514


def generate_ssh_key(path: Path) -> str:
    """Generates an SSH key pair at `path`, and returns the public key."""
    run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path)
    return path.with_suffix(".pub").read_text().strip()


def start_sshd(hypervisor: Hypervisor, public_key: str, **settings: str | int) -> str:
    """Authorizes `public_key` for `ops`, and returns the host key. No password is valid."""
    directory = hypervisor.get_path("/run/ssh")
    for name in "/run/ssh", "/run/sshd":
        hypervisor.get_path(name).mkdir(mode=0o755)
    users = Path("/etc/passwd").read_text() + "ops:*:0:0::/run/ssh:/bin/sh\n"
    (directory / "passwd").write_text(users)
    hypervisor.run_command("mount", "--bind", "/run/ssh/passwd", "/etc/passwd")
    (directory / "authorized").write_text(public_key)
    host_key = generate_ssh_key(directory / "key")
    settings = {
        "ListenAddress": f"127.0.0.1:{SSH_PORT}",
        "HostKey": "/run/ssh/key",
        "PidFile": "/run/ssh/pid",
        "AuthorizedKeysFile": "/run/ssh/authorized",
        "AllowUsers": "ops",
        "PermitRootLogin": "yes",
    } | settings
    (directory / "config").write_text(
        "".join(f"{name} {value}\n" for name, value in settings.items())
    )
    hypervisor.run_command("/usr/sbin/sshd", "-f", "/run/ssh/config", "-E", "/run/ssh/log")
    wait_until("sshd", (directory / "pid").exists)
    return host_key


def enable_listening(hypervisor: Hypervisor, **settings: str | int) -> None:
    hypervisor.stop_daemon()
    hypervisor.start_daemon("--listen", listen_addr="127.0.0.1", **settings)


def add_sasl_user(hypervisor: Hypervisor, name: str, password: str) -> None:
    """Must be called before `enable_listening`."""
    database = "/run/sasl/passwd.db"
    settings = f"mech_list: digest-md5\nsasldb_path: {database}\n"
    hypervisor.get_path("/run/sasl").mkdir()
    hypervisor.get_path("/run/sasl/libvirt.conf").write_text(settings)
    script = 'printf %s "$1" | saslpasswd2 -p -c -a libvirt -f "$2" "$3"'
    hypervisor.run_command("sh", "-c", script, "sh", password, database, name)


class CertificateAuthority:
    """`directory` is a `pkipath` with the CA certificate and a client certificate."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir()
        self._run_openssl_req("ca", "basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign")
        self._issue_certificate("client", "extendedKeyUsage=clientAuth")

    def enable_tls(self, hypervisor: Hypervisor, address: str = "127.0.0.1") -> None:
        """Enables TLS on `hypervisor`, with a server certificate for `address`."""
        self._issue_certificate(
            "server", "extendedKeyUsage=serverAuth", f"subjectAltName=IP:{address}"
        )
        files = {
            "ca_file": "cacert.pem",
            "cert_file": "servercert.pem",
            "key_file": "serverkey.pem",
        }
        for name in files.values():
            shutil.copy(self.directory / name, hypervisor.get_path("/etc/libvirt"))
        enable_listening(
            hypervisor, **{setting: f"/etc/libvirt/{name}" for setting, name in files.items()}
        )

    def enable_qemu_tls(self, hypervisor: Hypervisor, address: str) -> None:
        """Installs the certificates for migrations in QEMU's default directory, for `address`."""
        self._issue_certificate(
            "server", "extendedKeyUsage=serverAuth", f"subjectAltName=IP:{address}"
        )
        # An overlay on /etc keeps the new directory out of the machine's own.
        script = """
            mkdir -p /run/etc/upper/pki/qemu /run/etc/work /run/etc/libvirt
            mount --bind /etc/libvirt /run/etc/libvirt
            cp /etc/ld.so.cache /run/etc/upper
            mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work etc /etc
            mount --bind /run/etc/libvirt /etc/libvirt
        """
        hypervisor.run_command("sh", "-ec", script)
        for name in "ca-cert", "client-cert", "client-key", "server-cert", "server-key":
            shutil.copy(
                self.directory / f"{name.replace('-', '')}.pem",
                hypervisor.get_path(f"/etc/pki/qemu/{name}.pem"),
            )

    def _issue_certificate(self, name: str, *extensions: str) -> None:
        usage = ("basicConstraints=CA:FALSE", "keyUsage=digitalSignature,keyEncipherment")
        self._run_openssl_req(name, *usage, *extensions)

    def _run_openssl_req(self, name: str, *extensions: str) -> None:
        run_command(
            *("openssl", "req", "-config", "/dev/null", "-x509", "-noenc", "-days", "2"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-subj", f"/CN={name} of {self.directory.name}"),
            *("-keyout", f"{name}key.pem", "-out", f"{name}cert.pem"),
            *(() if name == "ca" else ("-CA", "cacert.pem", "-CAkey", "cakey.pem")),
            *(word for extension in extensions for word in ("-addext", extension)),
            cwd=self.directory,
        )
