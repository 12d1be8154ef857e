//! The generated names of undo snapshots and of the files that snapshots add.

use uuid::Uuid;

const UNDO_INFIX: &str = "-undo-";
const FILE_INFIX: &str = ".snapshot-";
const TOKEN_LENGTH: usize = 8;
/// Leaves room for the suffix within the 255 bytes of a file name.
const MAX_STEM_BYTES: usize = 200;

/// Random hexadecimal digits for a name.
pub fn generate_token() -> String {
    Uuid::new_v4().simple().to_string()[..TOKEN_LENGTH].to_owned()
}

fn is_token(text: &str) -> bool {
    text.len() == TOKEN_LENGTH && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub fn generate_undo_name(name: &str) -> String {
    format!("{name}{UNDO_INFIX}{}", generate_token())
}

/// The snapshot whose revert has saved the undo snapshot `name`. `None` for any other name.
pub fn parse_undo_name(name: &str) -> Option<&str> {
    name.rsplit_once(UNDO_INFIX).filter(|(_, token)| is_token(token)).map(|(owner, _)| owner)
}

/// The name of the disk's original file, if `path` is that of a file that a snapshot has added.
fn parse_stem(path: &str) -> Option<&str> {
    let (stem, suffix) = path.rsplit('/').next()?.rsplit_once(FILE_INFIX)?;
    let (token, extension) = suffix.split_once('.')?;
    (is_token(token) && ["qcow2", "memory", "nvram"].contains(&extension)).then_some(stem)
}

pub fn is_snapshot_file(path: &str) -> bool {
    parse_stem(path).is_some()
}

pub fn build_path(directory: &str, original_path: &str, token: &str, extension: &str) -> String {
    let stem = parse_stem(original_path).or(original_path.rsplit('/').next()).unwrap_or_default();
    format!("{directory}/{}{FILE_INFIX}{token}.{extension}", &stem[..stem.floor_char_boundary(MAX_STEM_BYTES)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlay_of_an_overlay_is_named_after_the_original_file() {
        let build_overlay_path = |base: &str| build_path("/pool", base, &generate_token(), "qcow2");
        let first = build_overlay_path("/dev/vg/data");
        let second = build_overlay_path(&first);
        assert_eq!([&first, &second].map(|path| parse_stem(path)), [Some("data"); 2]);
        assert!(!is_snapshot_file("/pool/data.snapshot-monday.qcow2"));
        assert!(build_overlay_path(&"é".repeat(120)).len() < "/pool/".len() + 256);
    }

    #[test]
    fn undo_name_identifies_its_snapshot() {
        let undo_name = generate_undo_name("a-undo-b");
        assert_eq!(parse_undo_name(&undo_name), Some("a-undo-b"));
        assert_eq!(parse_undo_name(&generate_undo_name(&undo_name)), Some(&*undo_name));
        assert_eq!(["a-undo-b", "a-undo-0123456z", "a"].map(parse_undo_name), [None; 3]);
    }
}
