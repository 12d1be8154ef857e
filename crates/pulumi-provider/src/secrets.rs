//! Tracks which values are secret, and redacts them from messages.
//!
//! Paths are not sufficient: a refresh can reorder a list's items, and an output can be derived from an input. So any
//! string that contains a secret's text, in any of its encodings, is secret too.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use quick_xml::escape::{escape, partial_escape};
use url::Url;

use crate::{Path, Value};

/// Shorter texts match by coincidence, so only their path is marked secret.
const MIN_MATCHED_LENGTH: usize = 4;
/// Outputs that are secret because they may contain copies of secret inputs. Their other contents, such as `restart`,
/// are not secret, so their texts are not matched.
const PATH_ONLY_SECRET_KEYS: [&str; 2] = ["__layer", "__sharingHosts"];
/// A longer text is a document, which is never re-encoded.
const MAX_REENCODED_LENGTH: usize = 4096;

#[derive(Clone, Default)]
pub struct Secrets {
    paths: BTreeSet<Path>,
    texts: BTreeSet<Arc<str>>,
}

impl Secrets {
    pub fn mark_secret(&mut self, path: &Path, value: &Value) {
        self.paths.insert(path.clone());
        if PATH_ONLY_SECRET_KEYS.contains(&path.get_root_key()) {
            return;
        }
        value.visit_recursively(path, &mut |_, inner| {
            let variants = inner.as_text().into_iter().flat_map(get_encodings);
            self.texts.extend(variants.filter(|text| text.len() >= MIN_MATCHED_LENGTH).map(Arc::from));
        });
    }

    /// Adds the secret texts of `other`, but not its paths.
    pub fn with_texts_of(mut self, other: &Secrets) -> Self {
        self.texts.extend(other.texts.iter().cloned());
        self
    }

    /// Adds the paths and the secret texts of `other`.
    pub fn with_paths_and_texts_of(mut self, other: &Secrets) -> Self {
        self.paths.extend(other.paths.iter().cloned());
        self.with_texts_of(other)
    }

    /// Adds `paths`, but not the texts at them.
    pub fn with_paths(mut self, paths: Vec<Path>) -> Self {
        self.paths.extend(paths);
        self
    }

    /// Only the paths, for values that are returned unchanged.
    pub fn to_paths_only(&self) -> Self {
        Self { paths: self.paths.clone(), texts: BTreeSet::new() }
    }

    /// Only the secret texts of at most `max_length` bytes, without paths.
    pub fn with_max_text_length(&self, max_length: usize) -> Self {
        let texts = self.texts.iter().filter(|text| text.len() <= max_length).cloned().collect();
        Self { paths: BTreeSet::new(), texts }
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.paths.iter()
    }

    pub fn is_secret(&self, path: &Path, value: &Value) -> bool {
        let contains_secret = |text: &str| self.texts.iter().any(|secret| text.contains(&**secret));
        self.paths.contains(path) || value.as_text().is_some_and(contains_secret)
    }

    /// Replaces each secret in `message` with `[secret]`, including components that a message may quote separately.
    pub fn redact_message(&self, message: &str) -> String {
        self.redact_with_ranges(message, [])
    }

    /// Like `redact_message`, and also redacts the password of every URL, whether or not it is marked secret.
    pub fn redact_with_url_passwords(&self, message: &str) -> String {
        self.redact_with_ranges(message, find_url_passwords(message))
    }

    fn redact_with_ranges(&self, message: &str, extra_ranges: impl IntoIterator<Item = Range<usize>>) -> String {
        // Secrets can overlap, so all are found before any is replaced.
        let mut is_redacted = vec![false; message.len()];
        extra_ranges.into_iter().for_each(|range| is_redacted[range].fill(true));
        let splits_word = |index: usize| {
            message[..index].ends_with(char::is_alphanumeric) && message[index..].starts_with(char::is_alphanumeric)
        };
        let find_ranges =
            |text: &str| message.match_indices(text).map(|(start, _)| start..start + text.len()).collect::<Vec<_>>();
        for text in &self.texts {
            let components = extract_components(text).into_iter().filter(|part| part.len() >= MIN_MATCHED_LENGTH);
            let components = components
                .flat_map(|part| find_ranges(&part))
                .filter(|range| !splits_word(range.start) && !splits_word(range.end));
            components.chain(find_ranges(text)).for_each(|range| is_redacted[range].fill(true));
        }
        let mut redacted = String::new();
        for (index, character) in message.char_indices() {
            if !is_redacted[index] {
                redacted.push(character);
            } else if index == 0 || !is_redacted[index - 1] {
                redacted.push_str("[secret]");
            }
        }
        redacted
    }
}

/// Whether a URL anywhere in `text` has a password. The URL may be invalid.
pub fn has_url_password(text: &str) -> bool {
    find_url_passwords(text).next().is_some()
}

/// The byte range of each URL's password in `text`.
fn find_url_passwords(text: &str) -> impl Iterator<Item = Range<usize>> {
    text.match_indices("://").filter_map(|(index, separator)| {
        let start = index + separator.len();
        let authority = text[start..].split(|c: char| c == '/' || c.is_whitespace()).next()?;
        let (userinfo, _) = authority.rsplit_once('@')?;
        Some(start + userinfo.find(':')? + 1..start + userinfo.len())
    })
}

/// `text` verbatim, normalized, and escaped for XML, Rust, a shell and QEMU.
fn get_encodings(text: &str) -> Vec<String> {
    let mut variants = vec![text.to_owned()];
    if text.len() > MAX_REENCODED_LENGTH {
        return variants;
    }
    let text = text.trim();
    let segments: Vec<_> = text.split('/').filter(|part| !part.is_empty()).collect();
    variants.extend([text.to_owned(), text.to_ascii_lowercase(), escape(text).into(), partial_escape(text).into()]);
    variants.extend([text.escape_debug().to_string(), text.replace('\'', r"'\''"), text.replace(',', ",,")]);
    variants.extend(text.starts_with('/').then(|| format!("/{}", segments.join("/"))));
    variants.extend(text.parse::<IpAddr>().map(|address| address.to_string()));
    // The common prefix of all addresses in a subnet.
    variants.extend(text.parse::<IpNet>().map(|net| {
        let [first, last] = [net.network(), net.broadcast()].map(|address| address.to_string());
        first.chars().zip(last.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a).collect()
    }));
    // A MAC address.
    variants.extend((text.matches('-').count() == 5).then(|| text.to_ascii_lowercase().replace('-', ":")));
    if let Some(mut url) = parse_url(text) {
        variants.push(url.to_string());
        variants.extend(url.set_password(None).map(|()| url.into()));
    } else if let Some((userinfo, host)) = text.rsplit_once('@') {
        variants.extend(userinfo.split_once(':').map(|(user, _)| format!("{user}@{host}")));
    }
    variants
}

fn parse_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| !url.cannot_be_a_base())
}

/// The attribute values and text nodes of XML, or the components of a URL or of `user:password@host`.
fn extract_components(text: &str) -> Vec<String> {
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.starts_with('<') {
        let values = text.split('=').skip(1).filter_map(|rest| {
            let quote = rest.trim_start().chars().next().filter(|c| "\"'".contains(*c))?;
            rest.split(quote).nth(1)
        });
        let texts = text.split('>').filter_map(|rest| rest.split('<').next());
        return values.chain(texts).map(|part| part.trim().to_owned()).collect();
    }
    let has_userinfo = text.contains('@') && !text.contains(['/', '\n']);
    let Some(url) = parse_url(text).or_else(|| parse_url(&format!("ssh://{text}")).filter(|_| has_userinfo)) else {
        return Vec::new();
    };
    let file_name = url.path().rsplit('/').next();
    // The id in `URI#id`.
    let ids = [url.fragment(), url.fragment().and_then(|id| id.rsplit('/').next())];
    let components = [Some(url.username()), url.password(), url.host_str(), Some(url.path()), file_name, url.query()];
    let add_decoded_form =
        |component: &str| [component.to_owned(), percent_decode_str(component).decode_utf8_lossy().into()];
    let values = url.query_pairs().map(|(_, value)| value.into_owned());
    components.into_iter().chain(ids).flatten().flat_map(add_decoded_form).chain(values).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::create_seeded_config;

    fn redact_secrets(secrets: &[&str], message: &str) -> String {
        let mut registered = Secrets::default();
        registered.mark_secret(&Path::default(), &Value::List(secrets.iter().map(|text| Value::from(*text)).collect()));
        registered.redact_message(message)
    }

    #[test]
    fn secret_is_redacted_in_every_encoding() {
        let cases = [
            ("a<b&c", "a&lt;b&amp;c"),
            ("52-54-00-AB-CD-EF", "52:54:00:ab:cd:ef"),
            ("FD00:0::09", "fd00::9"),
            ("/srv//hush/", "/srv/hush"),
            ("it's,hush", r"it'\''s,hush"),
            ("ops:word@kvm", "ops@kvm"),
            ("qemu+ssh://hush-host/system", "hush-host"),
            ("qemu:///system#pool/hush", "hush"),
            ("https://example.test/my image?key=1", "my image"),
            ("<domain><sound model='hush'/></domain>", "hush"),
        ];
        for (secret, variant) in cases {
            assert_eq!(redact_secrets(&[secret], &format!("no '{variant}' here")), "no '[secret]' here");
        }
    }

    #[test]
    fn overlapping_secrets_are_fully_redacted() {
        assert_eq!(redact_secrets(&["abcdef", "defghi", "cret"], "x abcdefghi y"), "x [secret] y");
    }

    #[test]
    fn password_is_found_in_embedded_url() {
        assert!(has_url_password("quiet inst.ks=https://me:p#w@example.test/ks"));
        assert!(!has_url_password("https://me@example.test:8080/a:b@c"));
    }

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn redacted_message_never_contains_the_secret(secret in "[<>='@:/A-Zé ]{4,12}", before in "[A-Zé ]{0,6}", after in ".{0,6}") {
            let message = format!("{before}{secret}{after}");
            prop_assert!(!redact_secrets(&[&secret], &message).contains(&secret));
        }
    }
}
