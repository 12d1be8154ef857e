"""Texts that users' states, hypervisors and caches contain, literally or hashed, never change.

A text may move to another file. It is pinned to one because words such as `image` have other uses.
"""

import pytest

from lab.project import PROJECT_ROOT
from lab.rust_source import find_string_literals

STORED_TEXTS = {
    "crates/pulumi-provider/src/secrets.rs": ["__layer", "__sharingHosts"],
    "crates/pulumi-provider/src/state.rs": ["__applied"],
    "provider/src/compat/mod.rs": ["__takenOver", "__defaults", "__format"],
    "provider/src/framework/driver/mod.rs": ["__imported", "__drift", ";unnamed"],
    "provider/src/framework/driver/moves.rs": ["pulumi-resource-libvirt/moved/{id}"],
    "provider/src/framework/driver/naming.rs": ["__autonamed"],
    "provider/src/framework/driver/private_state.rs": [
        *("__format", "__id", "__host", "__hostName", "__hostUuid"),
        *("__adopted", "__startOwed", "__autostartOwed", "__unseen", "__moveId", "__previousId"),
    ],
    "provider/src/framework/extra_xml.rs": ["__layer"],
    "provider/src/image/cache.rs": ["image", "draft"],
    "provider/src/image/mod.rs": ["pulumi-libvirt"],
    "provider/src/libvirt/block_copy.rs": ["pulumi-copy-"],
    "provider/src/libvirt/directory.rs": ["pulumi-look-"],
    "provider/src/libvirt/domain.rs": [
        "urn:pulumi-resource-libvirt:restart",
        "pulumi",
        "startOwed",
    ],
    "provider/src/resources/domain/disks/mod.rs": ["cloudinit"],
    "provider/src/resources/domain/first_boot.rs": [
        *("ignition", "opt/com.coreos/config"),
        *("combustion", "opt/org.opensuse.combustion/script"),
    ],
    "provider/src/resources/domain/migration/departure.rs": [
        "pulumi-resource-libvirt/departure/{domain_id}"
    ],
    "provider/src/resources/domain/mod.rs": ["__layer"],
    "provider/src/resources/domain/pending_changes.rs": [
        *("pending", "before", "detached", "file"),
        *("@restart", "@inputs", "@plugs", "@moves"),
    ],
    "provider/src/resources/domain/snapshots/files.rs": ["{}/{}", "memory"],
    "provider/src/storage/snapshot_journal.rs": [
        *("pulumi-snapshots", "urn:pulumi-resource-libvirt:snapshots", "journal")
    ],
    "provider/src/resources/domain/snapshots/mod.rs": ["__revertId", "__deleted"],
    "provider/src/resources/domain/snapshots/snapshot.rs": [
        "Pulumi has not finished creating or deleting this snapshot. Do not revert to it",
    ],
    "provider/src/resources/domain/snapshots/suspension.rs": [
        *("pulumi-suspension", "urn:pulumi-resource-libvirt:suspension", "suspension", "@paused")
    ],
    "provider/src/resources/network/mod.rs": ["__layer"],
    "provider/src/resources/pool/mod.rs": ["__layer"],
    "provider/src/resources/seeds/cloud_init.rs": ["__identity"],
    "provider/src/resources/seeds/combustion.rs": ["__identity"],
    "provider/src/resources/seeds/ignition.rs": ["__identity"],
    "provider/src/resources/volume/clone/journal.rs": ["/pulumi-clone"],
    "provider/src/resources/volume/mod.rs": [
        *("__incomplete", "__locked", "__identity", "__managedSince"),
        *("__initialMtime", "__exposedBytes", "__sharingHosts", "__movedCapacity", "__awaitsGuest"),
        "__lacksImportMark",
    ],
    "provider/src/resources/volume/staging.rs": ["pulumi-staging-", "{}/{volume_name}"],
    "provider/src/storage/attachments.rs": [
        *("xmlns:pulumi-disks", "urn:pulumi-resource-libvirt:disks"),
        *("metadata/pulumi-disks:attachments", "attachment", "@target", "@source"),
    ],
    "provider/src/storage/incomplete_marker.rs": ["pulumi-resource-libvirt/unfinished/{}/{name}"],
    "provider/src/storage/keyring.rs": [
        "Holds no value. The volume is opened by the secret ",
        "/passphrase-note",
    ],
    "provider/src/storage/record.rs": [
        *("/pulumi-record", "identity", "owner", "created", "format", "backingPath", "rawBytes"),
        *("detachedLayer", "managedSince", "declaredAt", "successor"),
        *("movedFrom", "movedTo", "content"),
    ],
    "provider/src/storage/snapshot_names.rs": ["-undo-", ".snapshot-", "memory", "nvram"],
    "provider/src/xml/layer.rs": ["pulumi:added", "pulumi:was"],
}


@pytest.mark.parametrize("file", STORED_TEXTS)
def test_stored_texts_are_string_literals(file):
    literals = find_string_literals((PROJECT_ROOT / file).read_text())
    assert [text for text in STORED_TEXTS[file] if text not in literals] == []


def test_literals_in_comments_and_unit_tests_are_ignored():
    source = """
        // "comment"
        const QUOTE: char = '"';
        #[cfg(test)]
        mod tests { fn check() { assert("}"); } const KEY: &str = "test"; }
        #[cfg(test)]
        mod testing;
        fn get<'a>() -> [&'a str; 2] { ["http://host", r#"a "raw" text"#] }
    """
    assert find_string_literals(source) == {"http://host", 'a "raw" text'}
