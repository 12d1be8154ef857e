//! Runs the steps of an update, and leaves it done, rolled back or recorded as partial state.
//!
//! Every step is idempotent, since a killed run stores nothing and the next one plans the same steps again.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use anyhow::{Context, Error, Result};

/// The executor's interface to the current request.
pub trait ExecutionContext {
    fn check_cancellation(&self) -> Result<()>;
    /// After this call, a failure is stored as partial state.
    fn record_partial_state(&self);
    fn clear_partial_state(&self);
    /// If true, the outcome of the last libvirt call is unknown.
    fn was_connection_lost(&self) -> bool;
    /// The kind of the object, as messages name it.
    fn get_kind(&self) -> &'static str;
}

type Action<'a, S, T = ()> = Box<dyn FnOnce(&mut S) -> Result<T> + 'a>;

enum Step<'a, S> {
    Apply { apply: Action<'a, S>, revert: Option<Action<'a, S>> },
    Commit,
    Restart { apply: Action<'a, S>, restore: Action<'a, S> },
    Replan(Action<'a, S, Option<UpdatePlan<'a, S>>>),
}

/// The named steps of an update, which share a state `S`.
pub struct UpdatePlan<'a, S = ()>(VecDeque<(&'static str, Step<'a, S>)>);

/// A plan with its state.
pub struct PlannedUpdate<'a> {
    /// The names of the steps, as the preview prints them.
    pub step_names: Vec<&'static str>,
    execute: BoundSteps<'a>,
}

type BoundSteps<'a> = Box<dyn FnOnce(&dyn ExecutionContext) -> Result<()> + 'a>;

impl<S> Default for UpdatePlan<'_, S> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<'a, S: 'a> UpdatePlan<'a, S> {
    /// Adds a step that a rollback does not revert.
    pub fn add_step(&mut self, name: &'static str, apply: impl FnOnce(&mut S) -> Result<()> + 'a) {
        self.0.push_back((name, Step::Apply { apply: Box::new(apply), revert: None }));
    }

    /// Adds a step that a rollback reverts with `revert`. If `apply` fails, it must have changed nothing.
    pub fn add_revertible_step(
        &mut self,
        name: &'static str,
        apply: impl FnOnce(&mut S) -> Result<()> + 'a,
        revert: impl FnOnce(&mut S) -> Result<()> + 'a,
    ) {
        self.0.push_back((name, Step::Apply { apply: Box::new(apply), revert: Some(Box::new(revert)) }));
    }

    /// A failure before this point is rolled back, and one after it is stored as partial state.
    pub fn add_commit(&mut self) {
        self.0.push_back(("commit", Step::Commit));
    }

    /// Adds a restart step, whose failure is rolled back even after the commit. The rollback first calls `restore`,
    /// which runs the object with its previous definition.
    pub fn add_restart_step(
        &mut self,
        name: &'static str,
        apply: impl FnOnce(&mut S) -> Result<()> + 'a,
        restore: impl FnOnce(&mut S) -> Result<()> + 'a,
    ) {
        self.0.push_back((name, Step::Restart { apply: Box::new(apply), restore: Box::new(restore) }));
    }

    /// Adds a step that may return a plan, which replaces all later steps.
    pub fn add_replanning_step(&mut self, name: &'static str, apply: impl FnOnce(&mut S) -> Result<Option<Self>> + 'a) {
        self.0.push_back((name, Step::Replan(Box::new(apply))));
    }

    #[cfg(test)]
    pub fn list_step_names(&self) -> String {
        Vec::from_iter(self.0.iter().map(|(name, _)| *name)).join(" ")
    }

    pub fn with_state(self, mut state: S) -> PlannedUpdate<'a> {
        let actions = self.0.iter().filter(|(_, step)| !matches!(step, Step::Commit));
        let step_names = actions.map(|(name, _)| *name).collect();
        PlannedUpdate { step_names, execute: Box::new(move |context| self.execute_steps(&mut state, context)) }
    }

    fn execute_steps(mut self, state: &mut S, context: &dyn ExecutionContext) -> Result<()> {
        let (mut reverts, mut is_committed, mut is_first_step) = (Vec::new(), false, true);
        while let Some((name, step)) = self.0.pop_front() {
            let _span = tracing::debug_span!("step", name).entered();
            let mut restore_action = None;
            // Cancellation is checked only where a rollback is complete: before the first step, and before a revertible
            // step that precedes the commit. Elsewhere it could leave a restart half done. Each wait checks it by
            // itself.
            let is_cancellable = std::mem::take(&mut is_first_step)
                || (!is_committed && matches!(step, Step::Apply { revert: Some(_), .. }));
            let result = if is_cancellable { context.check_cancellation() } else { Ok(()) }.and_then(|()| match step {
                Step::Apply { apply, revert } => apply(state).map(|()| reverts.extend(revert)),
                Step::Commit => {
                    is_committed = true;
                    context.record_partial_state();
                    Ok(())
                }
                Step::Restart { apply, restore } => apply(state).inspect_err(|_| restore_action = Some(restore)),
                Step::Replan(apply) => apply(state).map(|plan| plan.into_iter().for_each(|plan| self = plan)),
            });
            let Err(error) = result else { continue };
            if context.was_connection_lost() || (is_committed && restore_action.is_none()) {
                return Err(error);
            }
            return Err(roll_back(state, context, restore_action, reverts, error));
        }
        Ok(())
    }
}

fn roll_back<S>(
    state: &mut S,
    context: &dyn ExecutionContext,
    restore: Option<Action<S>>,
    reverts: Vec<Action<S>>,
    error: Error,
) -> Error {
    let (_span, is_restart) = (tracing::debug_span!("rollback").entered(), restore.is_some());
    let restored = restore.map_or(Ok(()), |restore| restore(state));
    // A failed revert does not prevent the remaining ones.
    let revert_all = |()| reverts.into_iter().rfold(Ok(()), |result: Result<()>, revert| result.and(revert(state)));
    if let Err(failure) = restored.and_then(revert_all).with_context(|| format!("{error:#}. The rollback failed too")) {
        return failure;
    }
    context.clear_partial_state();
    match is_restart {
        true => error.context(format!("the {} runs with its earlier definition again", context.get_kind())),
        false => error,
    }
}

impl<'a> PlannedUpdate<'a> {
    pub fn from_step(name: &'static str, apply: impl FnOnce() -> Result<()> + 'a) -> Self {
        let mut plan = UpdatePlan::default();
        plan.add_step(name, |()| apply());
        plan.with_state(())
    }

    pub fn with_no_steps() -> Self {
        UpdatePlan::default().with_state(())
    }

    pub fn execute_steps(self, context: &dyn ExecutionContext) -> Result<()> {
        (self.execute)(context)
    }
}
