//! Parsing, resolution and verification of `checksum`.

use std::fmt::{self, Display};
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use property_schema::Scalar;
use pulumi_provider::RequestContext;
use sha2::digest::DynDigest;
use sha2::{Sha256, Sha512};
use url::Url;

use super::Source;
use super::fetch::{Headers, SourceReader};

pub const MAX_CHECKSUM_FILE_SIZE: u64 = 16 << 20;

#[derive(Clone)]
pub enum Checksum {
    Digest(Digest),
    File(Source),
}

/// A SHA-256 or SHA-512 digest. Its length determines the algorithm.
#[derive(Clone, Debug, PartialEq)]
pub struct Digest(Vec<u8>);

impl Digest {
    fn from_hex(text: &str) -> Option<Self> {
        hex::decode(text).ok().filter(|bytes| [32, 64].contains(&bytes.len())).map(Self)
    }

    fn get_algorithm(&self) -> &'static str {
        if self.0.len() == 32 { "sha256" } else { "sha512" }
    }

    pub(super) fn into_verifier(self) -> Verifier {
        let hasher: Box<dyn DynDigest + Send> = match self.0.len() {
            32 => Box::new(Sha256::default()),
            _ => Box::new(Sha512::default()),
        };
        Verifier { hasher, expected: self }
    }
}

impl Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.get_algorithm(), hex::encode(&self.0))
    }
}

/// The digest that `checksum` resolves to.
pub struct ExpectedDigest {
    pub(super) digest: Digest,
    /// The digest was not fetched over plain HTTP.
    pub(super) is_trusted: bool,
}

impl ExpectedDigest {
    /// Verifies a file that `read` passes to its callback in order, and whose last sector QEMU has padded with zeros.
    /// libvirt does not report the unpadded length, so every possible one is tried.
    pub fn verify_padded(&self, read: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<()>) -> Result<()> {
        const MAX_PADDING: usize = 511;
        let (mut verifier, mut tail) = (self.digest.clone().into_verifier(), Vec::new());
        read(&mut |bytes| {
            tail.extend_from_slice(bytes);
            let ready_count = tail.len().saturating_sub(MAX_PADDING);
            verifier.hash_bytes(&tail[..ready_count]);
            tail.drain(..ready_count);
        })?;
        let data_length = tail.iter().rposition(|byte| *byte != 0).map_or(0, |index| index + 1);
        verifier.hash_bytes(&tail[..data_length]);
        for _ in data_length..tail.len() {
            if verifier.verify_digest().is_ok() {
                return Ok(());
            }
            verifier.hash_bytes(&[0]);
        }
        Ok(verifier.verify_digest()?)
    }
}

impl Checksum {
    /// Returns the digest for `image`. `read_checksums` returns the content of a checksum file.
    pub fn resolve_digest(
        &self,
        image: &Source,
        read_checksums: impl FnOnce(&Source) -> Result<Vec<u8>>,
    ) -> Result<ExpectedDigest> {
        let checksum_file = match self {
            Self::Digest(digest) => return Ok(ExpectedDigest { digest: digest.clone(), is_trusted: true }),
            Self::File(checksum_file) => checksum_file,
        };
        let bytes = read_checksums(checksum_file)?;
        let describe_failure = || format!("cannot use {} as `checksum`", checksum_file.to_redacted_string());
        ensure!(
            bytes.len() as u64 <= MAX_CHECKSUM_FILE_SIZE,
            "{}: a checksum file has at most 16 MiB",
            describe_failure()
        );
        let digest = find_digest(&image.get_file_name(), &bytes).with_context(describe_failure)?;
        Ok(ExpectedDigest { digest, is_trusted: !matches!(checksum_file, Source::Url(url) if url.scheme() == "http") })
    }
}

/// Reads a checksum file on the client, up to one byte beyond the size limit.
pub fn read_checksum_file(context: &RequestContext, checksum_file: &Source, headers: &Headers) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    SourceReader::open_checksum_file(context, checksum_file, headers)?
        .take(MAX_CHECKSUM_FILE_SIZE + 1)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Finds the digest for `file_name` in GNU lines (`DIGEST *name`) and BSD lines (`SHA256 (name) = DIGEST`). Other
/// lines, such as those of a signature, are ignored. A file that contains only a digest matches any name.
fn find_digest(file_name: &str, checksums: &[u8]) -> Result<Digest> {
    // A byte-order mark selects the encoding. PowerShell writes UTF-16.
    let convert_utf16 =
        |decode_unit: fn([u8; 2]) -> u16| checksums.as_chunks().0.iter().copied().map(decode_unit).collect::<Vec<_>>();
    let checksums = match checksums {
        [0xff, 0xfe, ..] => String::from_utf16_lossy(&convert_utf16(u16::from_le_bytes)).into(),
        [0xfe, 0xff, ..] => String::from_utf16_lossy(&convert_utf16(u16::from_be_bytes)).into(),
        _ => String::from_utf8_lossy(checksums),
    };
    let checksums = checksums.trim_start_matches('\u{feff}').trim();
    if let Some(digest) = Digest::from_hex(checksums) {
        return Ok(digest);
    }
    let entries = checksums.split(['\n', '\r']).map(str::trim).filter_map(|line| {
        let tags = ["SHA256", "SHA512", "SHA2-256", "SHA2-512"];
        let bsd_entry = tags.iter().find_map(|tag| line.strip_prefix(tag)).and_then(|rest| {
            let (name, digest) = rest.trim_start().strip_prefix('(')?.rsplit_once(')')?;
            Some((digest.trim_start_matches([' ', '=']), name))
        });
        let (digest, name) = bsd_entry.or_else(|| line.split_once(char::is_whitespace))?;
        Some((Digest::from_hex(digest)?, name.trim_start().trim_start_matches('*')))
    });
    let mut matching =
        entries.filter(|(_, name)| name.rsplit(['/', '\\']).next() == Some(file_name)).map(|(digest, _)| digest);
    let Some(digest) = matching.next() else {
        bail!("it has no SHA-256 or SHA-512 line for `{file_name}`; use another file, or the digest itself");
    };
    let has_conflict = matching.any(|other| other.get_algorithm() == digest.get_algorithm() && other != digest);
    ensure!(!has_conflict, "it has different digests for `{file_name}`; set `checksum` to the digest itself");
    Ok(digest)
}

impl Scalar for Checksum {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Source::parse(text).map(Self::File);
        }
        let text = text.trim().to_ascii_lowercase();
        let digest = Digest::from_hex(text.rsplit(':').next().unwrap_or_default());
        let digest = digest.filter(|digest| !text.contains(':') || digest.to_string() == text);
        digest.map(Self::Digest).ok_or_else(|| {
            "must be `sha256:` and 64 hex digits, `sha512:` and 128, or the URL of a checksum file".into()
        })
    }

    fn is_secret(&self) -> bool {
        matches!(self, Self::File(source) if source.is_secret())
    }
}

impl Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Digest(digest) => digest.fmt(f),
            // `parse` accepts a path only as a `file://` URL.
            Self::File(Source::File(path)) => Url::from_file_path(path).map_err(|()| fmt::Error)?.fmt(f),
            Self::File(source) => source.fmt(f),
        }
    }
}

pub(super) struct Verifier {
    hasher: Box<dyn DynDigest + Send>,
    expected: Digest,
}

impl Verifier {
    pub fn hash_bytes(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
    }

    pub fn verify_digest(&self) -> io::Result<()> {
        let (actual, expected) = (Digest(self.hasher.box_clone().finalize().into()), &self.expected);
        if actual == *expected {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "the image has the checksum {actual}, not {expected}; it is corrupt, or `checksum` belongs to another version"
        )))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use pulumi_provider::testing::create_seeded_config;

    const ABC_SHA256: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn published_checksum_file_formats_are_parsed() {
        let other = "0".repeat(64);
        let files = [
            format!("{other}  disk.img.xz\n{ABC_SHA256}  disk.img\n"),
            format!("\u{feff}{} *disk.img\r\n", ABC_SHA256.to_uppercase()),
            format!("{ABC_SHA256}  ./images/disk.img"),
            format!(
                "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n# disk.img: 3 bytes\nSHA256 (disk.img) = {ABC_SHA256}\n"
            ),
            format!("{ABC_SHA256}\n"),
            format!("SHA2-256(disk.img)= {ABC_SHA256}\r{other}  other\r"),
            format!("{ABC_SHA256} *.\\images\\disk.img"),
        ];
        for file in files {
            let with_bom = format!("\u{feff}{}", file.trim_start_matches('\u{feff}'));
            let convert_utf16 = |order: fn(u16) -> [u8; 2]| with_bom.encode_utf16().flat_map(order).collect();
            for bytes in [file.clone().into_bytes(), convert_utf16(u16::to_le_bytes), convert_utf16(u16::to_be_bytes)] {
                assert_eq!(find_digest("disk.img", &bytes).ok(), Digest::from_hex(ABC_SHA256), "{file}");
            }
        }
        assert!(find_digest("disk.img", format!("{ABC_SHA256}  other-disk.img").as_bytes()).is_err());
        assert!(find_digest("disk.img", format!("{ABC_SHA256}  a/disk.img\n{other}  b/disk.img").as_bytes()).is_err());
    }

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn unrelated_lines_are_ignored(
            other_lines in "(SHA256|SHA512|[ ()=*/é\\r\\n]|disk|0{64}){0,24}",
            bytes: Vec<u8>,
        ) {
            let other_lines = [other_lines.as_bytes(), &bytes].concat();
            let image_line = format!("\n{ABC_SHA256}  disk.img\n");
            let checksums = [b"#\n", &other_lines[..], image_line.as_bytes(), &other_lines].concat();
            prop_assert_eq!(find_digest("disk.img", &checksums).ok(), Digest::from_hex(ABC_SHA256));
            prop_assert!(find_digest("disk.img", &[&other_lines[..], b"\n#"].concat()).is_err());
        }
    }

    #[test]
    fn digest_length_must_match_algorithm() {
        assert_eq!(Checksum::parse(ABC_SHA256).unwrap().to_string(), format!("sha256:{ABC_SHA256}"));
        for invalid in [format!("sha512:{ABC_SHA256}"), format!("md5:{}", &ABC_SHA256[..32]), "SHA256SUMS".into()] {
            assert!(Checksum::parse(&invalid).is_err(), "{invalid}");
        }
    }

    #[test]
    fn padding_is_ignored_up_to_one_sector() {
        let is_accepted = |content: &[u8], padded: &[u8]| {
            let digest = Digest(<Sha256 as sha2::Digest>::digest(content).to_vec());
            let read = |consume: &mut dyn FnMut(&[u8])| {
                padded.chunks(300).for_each(consume);
                Ok(())
            };
            ExpectedDigest { digest, is_trusted: true }.verify_padded(read).is_ok()
        };
        let padded = [&[1; 400][..], &[0; 624]].concat();
        assert_eq!(
            [512, 513, 700, 1024].map(|length| is_accepted(&padded[..length], &padded)),
            [false, true, true, true]
        );
        assert_eq!([1023, 1024].map(|length| is_accepted(&[1; 1024][..length], &[1; 1024])), [false, true]);
    }

    #[test]
    fn verifier_accepts_only_expected_content() {
        let mut verifier = Digest::from_hex(ABC_SHA256).unwrap().into_verifier();
        verifier.hash_bytes(b"ab");
        assert!(verifier.verify_digest().unwrap_err().to_string().contains(ABC_SHA256));
        verifier.hash_bytes(b"c");
        assert!(verifier.verify_digest().is_ok());
    }
}
