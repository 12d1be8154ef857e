use property_schema::{InputDiff, PropertyObject, ValidationErrors, reconcile_state, validate_properties};
use pulumi_provider::Map;
use pulumi_provider::testing::map;

use super::Machine;

fn describe_changes(old: &Map, new: &Map, current: &Map) -> Vec<String> {
    let diff = InputDiff::from_inputs(Machine::SCHEMA, old, new, current);
    diff.changes.iter().map(|change| format!("{} {:?} {:?}", change.path, change.kind, change.impact)).collect()
}

#[test]
fn all_validation_errors_are_reported_with_path_and_advice() {
    let inputs = map!({
        "memory": 2048, "vcpu": 1.5, "nmae": "x", "address": "x", "options": "?",
        "disks": [{"cache": "fast", "file": "/a", "device": "/b"}, {"file": "?", "readOnly": "yes"}], "hosts": [{}],
    });
    let mut errors = ValidationErrors::default();
    let partial_inputs = validate_properties::<Machine>(&inputs, &mut errors).unwrap();
    let messages: Vec<_> = errors.0.iter().map(|failure| format!("{}: {}", failure.path, failure.reason)).collect();
    assert_eq!(
        messages,
        [
            "address: is an output and cannot be set; remove it",
            "nmae: is not an input; did you mean `name`?",
            "memory: needs a unit; write a string such as `512MiB`, `20GiB` or `10000000B`",
            "vcpu: must be a whole number from 1 to 8, without quotes",
            "disks[0].file: cannot be set together with `device`; remove one of them",
            "disks[0].cache: must be one of `none`, `write-back`",
            "disks[1].readOnly: must be true or false, without quotes",
            "hosts[0].mac: is required; set it",
        ]
    );
    assert!(
        partial_inputs.is_unresolved("options")
            && partial_inputs.is_unresolved("memory")
            && !partial_inputs.is_unresolved("name")
    );
}

#[test]
fn equivalent_values_are_not_changes() {
    let old = map!({"name": "a", "memory": "1GiB", "notes": "x"});
    let current = map!({"name": "a", "memory": "1GiB", "notes": "x", "vcpu": 2});
    let equivalent = map!({"memory": "1024M", "notes": "x", "vcpu": 2, "disposable": false});
    assert_eq!(describe_changes(&old, &equivalent, &current), [""; 0]);
    assert_eq!(
        describe_changes(&old, &map!({"name": "?", "memory": "2G", "vcpu": 1}), &current),
        ["name Update Replace", "notes Delete Live", "memory Update Restart", "vcpu Add Restart"]
    );
}

#[test]
fn devices_match_by_key_not_index() {
    let old = map!({"disks": [{"file": "/a"}, {"file": "/b"}]});
    let current = map!({"disks": [{"file": "/a", "target": "vda"}, {"file": "/b", "target": "vdb"}]});
    let diff_against = |new| describe_changes(&old, &new, &current);
    assert_eq!(diff_against(map!({"disks": [{"file": "/b"}]})), ["disks[0] Delete Live"]);
    assert_eq!(diff_against(map!({"disks": [{"file": "/b"}, {"file": "/a"}]})), ["disks Update Free"]);
    assert_eq!(diff_against(map!({"disks": [{"file": "/c"}, {"file": "/b"}]})), ["disks[0].file Update Restart"]);
    assert_eq!(diff_against(map!({"disks": "?"})), ["disks Update Restart"]);
}

#[test]
fn unmanaged_entry_in_shared_list_is_neither_drift_nor_updated() {
    let observed =
        map!({"hosts": [{"mac": "02:00:00:00:00:01", "name": "theirs"}], "disks": [{"file": "/x", "target": "vda"}]});
    let declared = map!({"hosts": [], "disks": []});
    let inputs = reconcile_state(Machine::SCHEMA, &declared, &declared, &observed).inputs;
    assert_eq!(inputs, map!({"hosts": [], "disks": [{"file": "/x", "target": "vda"}]}));
    let managed = map!({"hosts": [{"mac": "02:00:00:00:00:01", "name": "ours"}]});
    assert_eq!(describe_changes(&Map::new(), &managed, &observed)[0], "hosts[0] Add Live");
}
