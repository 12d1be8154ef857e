//! Changes that apply to a running domain or network only after a restart.

use property_schema::{Change, ChangeImpact, PropertyType, ValidationErrors};
use pulumi_provider::DiffKind;

use super::lifecycle::{AUTOSTART_KEY, RUNNING_KEY};
use super::resource::ResourceUpdate;

pub const RESTART_PENDING_KEY: &str = "restartPending";

/// What to do with a change that needs a restart.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum RestartPolicy {
    /// Restart now, once for all changes.
    Restart,
    /// Save the change for the next start, and set `restartPending`.
    Defer,
    /// Refuse the change in the preview.
    Fail,
}

impl RestartPolicy {
    /// `is_restart_pending` is true if an earlier change still requires a restart.
    pub fn classify_changes<R>(self, update: &mut ResourceUpdate<R>, is_restart_pending: bool) {
        if is_restart_pending && self != Self::Defer {
            let mut change = Change::new(RESTART_PENDING_KEY, DiffKind::Update, ChangeImpact::Restart);
            change.reason = Some("an earlier change requires it".into());
            update.diff.changes.push(change);
        }
        if update.diff.has_impact(ChangeImpact::Restart) || update.diff.has_change_at(RUNNING_KEY) {
            update.mark_output_unknown(RESTART_PENDING_KEY);
        }
    }

    /// Reclassifies the changes by the object's current state. `is_restart_pending` is read from the host, not the
    /// state.
    pub fn validate_update<R>(
        self,
        update: &mut ResourceUpdate<R>,
        is_running: bool,
        is_restart_pending: bool,
        errors: &mut ValidationErrors,
    ) {
        if !is_restart_pending {
            update.diff.set_impact(RESTART_PENDING_KEY, ChangeImpact::Free, "it has been restarted since");
        }
        let stays_running = is_running && update.get_changed_input(RUNNING_KEY) != Some(false);
        let affects_running =
            |change: &&mut Change| [ChangeImpact::Live, ChangeImpact::Restart].contains(&change.impact);
        for change in update.diff.changes.iter_mut().filter(affects_running) {
            let reason = change.reason.clone();
            match (self, change.impact) {
                _ if [RUNNING_KEY, AUTOSTART_KEY].contains(&change.path.get_root_key()) => {}
                _ if !stays_running => change.set_impact(ChangeImpact::Free, "it applies from the next start"),
                (Self::Defer, ChangeImpact::Restart) => {
                    let reason = reason.map(|reason| format!("{reason}; ")).unwrap_or_default();
                    change.set_impact(ChangeImpact::Restart, &format!("{reason}deferred by `restartPolicy`"));
                }
                (Self::Fail, ChangeImpact::Restart) => errors.add_error(
                    change.path.clone(),
                    format!(
                        "needs a restart, which `restartPolicy` forbids{}; set that to `restart` or `defer`, or undo the change",
                        reason.map(|reason| format!(" ({reason})")).unwrap_or_default()
                    ),
                ),
                _ => {}
            }
        }
    }

    pub fn should_restart_now<R>(self, update: &ResourceUpdate<R>) -> bool {
        self == Self::Restart && update.diff.has_impact(ChangeImpact::Restart)
    }
}
