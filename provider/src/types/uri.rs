//! Hypervisor URIs, and object ids that may include one.

use std::fmt::{self, Display};

use percent_encoding::percent_decode_str;
use property_schema::Scalar;
use url::Url;
use uuid::Uuid;

use super::{Name, define_string_newtype};

const REMOTE_TRANSPORTS: [&str; 5] = ["ssh", "libssh", "libssh2", "tcp", "tls"];

define_string_newtype!(
    /// A libvirt URI.
    HostUri
);

impl HostUri {
    /// The URI that `alias` maps to in `configuration`, the content of a `libvirt.conf`.
    pub fn resolve_alias<'a>(alias: &str, configuration: &'a str) -> Option<&'a str> {
        let lines = configuration.lines().filter_map(|line| line.split('#').next());
        let mut strings = lines.flat_map(|line| line.split(['"', '\'']).skip(1).step_by(2));
        strings.find_map(|entry| entry.strip_prefix(alias)?.strip_prefix('=').filter(|_| !alias.contains(':')))
    }

    /// Splits `URI#id` into its parts. The URI is optional.
    pub fn split_qualified_id(id: &str) -> Result<(Option<Self>, &str), String> {
        // A name can contain `#` too.
        let Some((uri, id)) = id.split_once('#').filter(|(uri, _)| uri.contains("://")) else { return Ok((None, id)) };
        Ok((Some(Self::parse(uri).map_err(|reason| format!("has a part before `#` that {reason}"))?), id))
    }

    /// No transport reads a password from the URI, and every message about the host would expose it.
    pub fn strip_password(self) -> Self {
        let url = Url::parse(&self).ok().filter(|url| url.password().is_some());
        url.and_then(|mut url| url.set_password(None).ok().map(|()| Self(url.into()))).unwrap_or(self)
    }

    /// The URI to connect to, with `no_tty=1` for SSH so that ssh fails instead of prompting.
    pub fn to_noninteractive_uri(&self) -> String {
        let is_ssh = self.split("://").next().is_some_and(|scheme| scheme.ends_with("+ssh"));
        // libvirt uses the last value of a repeated parameter.
        match is_ssh {
            true => format!("{self}{}no_tty=1", if self.contains('?') { '&' } else { '?' }),
            false => self.to_string(),
        }
    }
}

impl Scalar for HostUri {
    const DOC: &'static str = "The hypervisor: a libvirt URI, or `[user@]name[:port]` for SSH. A different URI for the \
        same hypervisor changes nothing. On a different hypervisor the resource is created, and then deleted on the old one.";

    fn parse(text: &str) -> Result<Self, String> {
        let text = String::parse(text.trim())?;
        let is_ssh_shorthand = !text.contains(['/', '?', '#']);
        let uri = if is_ssh_shorthand { format!("qemu+ssh://{text}/system") } else { text };
        // ssh would parse a name that starts with `-` as an option, and it passes names to the shell of a
        // `ProxyCommand`.
        let is_safe_component = |part: &str, allowed_symbols: &str| {
            let part = percent_decode_str(part).decode_utf8_lossy();
            !part.starts_with('-') && part.chars().all(|c| c.is_alphanumeric() || allowed_symbols.contains(c))
        };
        let is_valid_url = |url: &Url| {
            is_safe_component(url.username(), "-_.@+\\")
                && is_safe_component(url.host_str().unwrap_or_default(), "-_.[:]")
                && url.fragment().is_none()
                && !uri.contains(char::is_whitespace)
        };
        let Some(url) = Url::parse(&uri).ok().filter(|url| uri.contains("://") && is_valid_url(url)) else {
            return Err("must be a libvirt URI such as `qemu:///system`, or `[user@]name[:port]` for SSH".into());
        };
        // libvirt would default to `localhost`, so an empty variable in a program would deploy to the wrong machine.
        let is_remote =
            url.scheme().split_once('+').is_some_and(|(_, transport)| REMOTE_TRANSPORTS.contains(&transport));
        match is_remote && url.host_str().is_none_or(str::is_empty) {
            true => Err("has no host name after `://`; write `localhost` if you mean this machine".into()),
            false => Ok(Self(uri)),
        }
    }

    fn is_secret(&self) -> bool {
        Url::parse(self).is_ok_and(|url| url.password().is_some())
    }
}

/// A resource's `id`. It is a UUID, except that Pulumi keeps the `id` passed to `.get()` unchanged.
#[derive(Clone, PartialEq)]
pub struct ObjectId {
    pub host: Option<HostUri>,
    pub uuid_or_name: Name,
}

impl ObjectId {
    /// The UUID or name to look up on the host at `uri`. Fails for a name on another host, since names such as
    /// `default` are not unique across hosts.
    pub fn resolve_on_host(&self, uri: &HostUri, kind: &str) -> anyhow::Result<&Name> {
        let name = &self.uuid_or_name;
        match self.host.clone().map(HostUri::strip_password) {
            Some(other) if other != *uri && name.parse::<Uuid>().is_err() => {
                anyhow::bail!("the {kind} `{name}` is on {other}, not on {uri}; set `host` to the former")
            }
            _ => Ok(name),
        }
    }
}

impl From<Name> for ObjectId {
    fn from(name: Name) -> Self {
        Self { host: None, uuid_or_name: name }
    }
}

impl From<Uuid> for ObjectId {
    fn from(uuid: Uuid) -> Self {
        Self { host: None, uuid_or_name: Name(uuid.to_string()) }
    }
}

impl Scalar for ObjectId {
    fn parse(text: &str) -> Result<Self, String> {
        let (host, id) = HostUri::split_qualified_id(text)?;
        let name = Name::parse(id).map_err(|_| match id.contains('/') {
            true => "is a path, as a Volume's `id` is; pass the `id` or the name of a Network or a Pool",
            false => "must be the resource's `id`: a UUID or a name",
        })?;
        Ok(Self { host, ..id.parse::<Uuid>().map_or(Self { host: None, uuid_or_name: name }, Self::from) })
    }

    fn is_satisfied_by(&self, current: &Self) -> bool {
        self.uuid_or_name == current.uuid_or_name
    }

    fn is_secret(&self) -> bool {
        self.host.as_ref().is_some_and(HostUri::is_secret)
    }
}

impl Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.host.iter().try_for_each(|host| write!(f, "{host}#"))?;
        self.uuid_or_name.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bare_hostname_uses_noninteractive_ssh() {
        let uri = HostUri::parse("ops@kvm1:2222").unwrap();
        assert_eq!(&*uri, "qemu+ssh://ops@kvm1:2222/system");
        assert_eq!(uri.to_noninteractive_uri(), "qemu+ssh://ops@kvm1:2222/system?no_tty=1");
        assert_eq!(HostUri::parse("qemu:///system").unwrap().to_noninteractive_uri(), "qemu:///system");
    }

    #[test]
    fn empty_remote_hostname_is_rejected() {
        for invalid in ["", " ", "ops@", ":22", "qemu+ssh:///system", "qemu+tls:///system", "qemu+ssh://ops@/system"] {
            assert!(HostUri::parse(invalid).is_err(), "{invalid}");
        }
        assert_eq!(&*HostUri::parse("[::1]:22").unwrap(), "qemu+ssh://[::1]:22/system");
    }

    #[test]
    fn alias_lookup_is_exact_and_ignores_comments() {
        let text = "#  \"hail=test:///old\"\nuri_aliases = [\n \"hail2=test:///b\", \"hail=qemu:///system?a=b\",\n]";
        assert_eq!(HostUri::resolve_alias("hail", text), Some("qemu:///system?a=b"));
        assert_eq!(HostUri::resolve_alias("hai", text), None);
    }

    #[test]
    fn ssh_option_injection_is_rejected() {
        for invalid in ["-oProxyCommand=x", "qemu+ssh://-v/system", "-l@kvm1", "a b", "qemu:/system", "kvm1/system"] {
            assert!(HostUri::parse(invalid).is_err(), "{invalid}");
        }
        for invalid in ["%2Dv", "%2Dl@kvm1", "kvm1;x", "$(x)", "a%0Ab@kvm1"] {
            assert!(HostUri::parse(invalid).is_err(), "{invalid}");
        }
    }
}
