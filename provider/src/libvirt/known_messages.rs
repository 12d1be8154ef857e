//! The failures that have no distinct error code, and the message text that identifies each.

/// A failure reported by ssh, QEMU or libvirt's client library.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KnownMessage {
    HostKeyChanged,
    HostKeyUnknown,
    SshLoginDenied,
    CredentialsMissing,
    CertificateRejected,
    SocketAccessDenied,
    ModularDaemonUnreachable,
    LocalSocketUnreachable,
    ServerUnreachable,
    RemoteSocketUnreachable,
    KeepaliveTimeout,
    LuksBenchmarkFailed,
    RedirectRejected,
    BlockDriverMissing,
    Virtio9pMissing,
    QemuPermissionDenied,
    /// Another process has any of QEMU's locks on the image.
    ImageLocked,
    ImageWriteLocked,
}

const FRAGMENTS: &[(KnownMessage, &str)] = &[
    (KnownMessage::HostKeyChanged, "HOST IDENTIFICATION HAS CHANGED"),
    (KnownMessage::HostKeyUnknown, "Host key verification failed"),
    (KnownMessage::SshLoginDenied, "Permission denied ("),
    (KnownMessage::CredentialsMissing, "Failed to collect auth credentials"),
    (KnownMessage::CertificateRejected, "ertificate"),
    (KnownMessage::SocketAccessDenied, "': Permission denied"),
    (KnownMessage::SocketAccessDenied, "polkit"),
    (KnownMessage::ModularDaemonUnreachable, "virtqemud-sock"),
    (KnownMessage::LocalSocketUnreachable, "Failed to connect socket"),
    (KnownMessage::ServerUnreachable, "unable to connect to server"),
    // `virt-ssh-helper` translates its error and ssh transmits no error code, so only the socket path is stable.
    (KnownMessage::RemoteSocketUnreachable, "-sock"),
    (KnownMessage::KeepaliveTimeout, "keepalive timeout"),
    // QEMU does not translate its messages.
    (KnownMessage::LuksBenchmarkFailed, "Unable to get accurate CPU usage"),
    (KnownMessage::RedirectRejected, super::block_copy::REJECTING_PROXY),
    (KnownMessage::BlockDriverMissing, "Unknown driver"),
    (KnownMessage::BlockDriverMissing, "is not whitelisted"),
    (KnownMessage::Virtio9pMissing, "'virtio-9p-device' not found"),
    (KnownMessage::QemuPermissionDenied, "Permission denied"),
    (KnownMessage::ImageLocked, "\" lock"),
    (KnownMessage::ImageWriteLocked, "\"write\" lock"),
];

impl KnownMessage {
    /// Whether `error` or one of its causes reports this failure.
    pub fn matches_error(self, error: &anyhow::Error) -> bool {
        self.matches_text(&format!("{error:#}"))
    }

    pub(super) fn matches_text(self, text: &str) -> bool {
        FRAGMENTS.iter().any(|(message, fragment)| *message == self && text.contains(fragment))
    }
}

/// Whether the first line of ssh's output in `reason` means that sshd has too many pending logins (`MaxStartups`).
/// Later versions of OpenSSH often name only the peer that closed the connection.
pub(super) fn is_sshd_busy(reason: &str) -> bool {
    let line = reason.lines().next().and_then(|line| line.split_once(" data: ")).map_or("", |(_, output)| output);
    let starts_with_any = |prefixes: [&str; 2]| prefixes.iter().any(|prefix| line.starts_with(prefix));
    starts_with_any(["kex_exchange_identification", "banner exchange"])
        || (starts_with_any(["Connection closed by ", "Connection reset by "]) && line.contains(" port "))
}

#[cfg(test)]
mod tests {
    use super::KnownMessage::*;
    use super::*;

    #[test]
    fn each_sample_matches_exactly_its_failures() {
        let samples: &[(&str, &[KnownMessage])] = &[
            ("WARNING: REMOTE HOST IDENTIFICATION HAS CHANGED!", &[HostKeyChanged]),
            ("Cannot recv data: Host key verification failed.", &[HostKeyUnknown]),
            ("ops@kvm: Permission denied (publickey).", &[SshLoginDenied, QemuPermissionDenied]),
            ("authentication failed: Failed to collect auth credentials", &[CredentialsMissing]),
            ("Cannot read CA certificate '/etc/pki/CA/cacert.pem'", &[CertificateRejected]),
            ("Certificate failed validation", &[CertificateRejected]),
            ("authentication unavailable: no polkit agent available", &[SocketAccessDenied]),
            (
                "Failed to connect socket to '/run/libvirt/libvirt-sock': Permission denied",
                &[SocketAccessDenied, LocalSocketUnreachable, RemoteSocketUnreachable, QemuPermissionDenied],
            ),
            ("Socket '/run/libvirt/virtqemud-sock' fehlt", &[ModularDaemonUnreachable, RemoteSocketUnreachable]),
            ("unable to connect to server at 'kvm:16514': Connection refused", &[ServerUnreachable]),
            ("internal error: connection closed due to keepalive timeout", &[KeepaliveTimeout]),
            ("qemu-img: disk.luks: Unable to get accurate CPU usage", &[LuksBenchmarkFailed]),
            ("CURL: Unsupported proxy scheme for 'downgrade-refused://127.0.0.1'", &[RedirectRejected]),
            ("Unknown driver 'https'", &[BlockDriverMissing]),
            ("Driver 'http' is not whitelisted", &[BlockDriverMissing]),
            ("Device 'virtio-9p-device' not found", &[Virtio9pMissing]),
            ("Failed to get shared \"write\" lock", &[ImageLocked, ImageWriteLocked]),
            ("Failed to get \"consistent read\" lock", &[ImageLocked]),
            ("internal error: client socket is closed", &[]),
        ];
        for (text, expected) in samples {
            let error = anyhow::anyhow!("{text}").context("outer");
            let mut actual: Vec<_> = FRAGMENTS.iter().map(|(message, _)| *message).collect();
            actual.dedup();
            actual.retain(|message| message.matches_error(&error));
            assert_eq!(actual, *expected, "{text}");
        }
        for (_, fragment) in FRAGMENTS {
            assert!(samples.iter().any(|(text, _)| text.contains(fragment)), "no sample has `{fragment}`");
        }
    }

    #[test]
    fn busy_sshd_is_recognized_in_output_of_old_and_new_clients() {
        let busy = [
            "Cannot recv data: kex_exchange_identification: read: Connection reset by peer\nConnection reset by ::1 port 22",
            "Cannot recv data: Connection closed by 127.0.0.1 port 22: Connection reset by peer",
            "End of file while reading data: Connection closed by UNKNOWN port 65535: Input/output error",
        ];
        assert_eq!(busy.map(is_sshd_busy), [true; 3]);
        let other = [
            "Cannot recv data: Connection reset by peer",
            "Cannot recv data: ssh: connect to host jump port 22: Connection refused\nConnection closed by UNKNOWN port 65535",
        ];
        assert_eq!(other.map(is_sshd_busy), [false; 2]);
    }
}
