//! Converts a resource's differences to a `DiffResponse`.

use std::collections::BTreeSet;

use crate::proto::diff_response::DiffChanges;
use crate::proto::property_diff::Kind;
use crate::proto::{DiffResponse, PropertyDiff};
use crate::{DiffKind, Map, Path, PropertyDifference, ResourceDiff};

impl ResourceDiff {
    /// One difference, without replacement, for each top-level value that differs.
    pub fn from_inputs(old: &Map, new: &Map) -> Self {
        let names: BTreeSet<_> = old.keys().chain(new.keys()).collect();
        let differences = names.into_iter().filter_map(|name| {
            let kind = match (old.get(name), new.get(name)) {
                (old, new) if old == new || name.starts_with("__") => return None,
                (None, _) => DiffKind::Add,
                (_, None) => DiffKind::Delete,
                _ => DiffKind::Update,
            };
            let path = Path::default().with_field(name);
            Some(PropertyDifference { path, kind, requires_replacement: false })
        });
        Self { differences: differences.collect(), ..Self::default() }
    }

    pub(super) fn into_response(self) -> DiffResponse {
        let differences = merge_nested_differences(self.differences);
        let collect_roots = |only_replacing: bool| {
            let selected = differences.iter().filter(|difference| difference.requires_replacement || !only_replacing);
            let roots: BTreeSet<_> = selected.map(|difference| difference.path.get_root_key().to_owned()).collect();
            roots.into_iter().collect()
        };
        let changes = match differences.is_empty() && !self.rewrites_state {
            true => DiffChanges::DiffNone,
            false => DiffChanges::DiffSome,
        };
        DiffResponse {
            changes: changes.into(),
            diffs: collect_roots(false),
            replaces: collect_roots(true),
            delete_before_replace: self.delete_before_replace,
            has_detailed_diff: true,
            detailed_diff: differences.iter().map(to_detailed_diff_entry).collect(),
        }
    }
}

/// The engine accepts one entry per value, so nested entries are merged into their ancestor's.
fn merge_nested_differences(mut differences: Vec<PropertyDifference>) -> Vec<PropertyDifference> {
    differences.sort_by(|a, b| a.path.cmp(&b.path));
    differences.dedup_by(|inner, outer| {
        let overlaps = inner.path.is_within(&outer.path);
        if overlaps {
            outer.requires_replacement |= inner.requires_replacement;
            if inner.kind != outer.kind {
                outer.kind = DiffKind::Update;
            }
        }
        overlaps
    });
    differences
}

fn to_detailed_diff_entry(difference: &PropertyDifference) -> (String, PropertyDiff) {
    let kind = match (difference.kind, difference.requires_replacement) {
        (DiffKind::Add, false) => Kind::Add,
        (DiffKind::Add, true) => Kind::AddReplace,
        (DiffKind::Update, false) => Kind::Update,
        (DiffKind::Update, true) => Kind::UpdateReplace,
        (DiffKind::Delete, false) => Kind::Delete,
        (DiffKind::Delete, true) => Kind::DeleteReplace,
    };
    let entry = PropertyDiff { kind: kind.into(), input_diff: true };
    (difference.path.to_string(), entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ancestor_entry_inherits_replacement_from_nested_entry() {
        let disk = Path::from("disks").with_index(0);
        let differences = vec![
            PropertyDifference { path: disk.with_field("bus"), kind: DiffKind::Add, requires_replacement: true },
            PropertyDifference { path: disk, kind: DiffKind::Delete, requires_replacement: false },
            PropertyDifference { path: "vcpu".into(), kind: DiffKind::Add, requires_replacement: false },
        ];
        let response = ResourceDiff { differences, ..ResourceDiff::default() }.into_response();
        assert_eq!(response.diffs, ["disks", "vcpu"]);
        assert_eq!(response.replaces, ["disks"]);
        assert_eq!(response.detailed_diff.len(), 2);
        assert_eq!(response.detailed_diff["disks[0]"].kind(), Kind::UpdateReplace);
    }
}
