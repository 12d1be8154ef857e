//! The steps of a pool's update.

use anyhow::Result;
use property_schema::{ChangeImpact, PropertyObject};

use super::{Pool, apply_type_defaults, power};
use crate::framework::driver::Operation;
use crate::framework::executor::{PlannedUpdate, UpdatePlan};
use crate::framework::extra_xml::Definition;
use crate::framework::lifecycle::{self, DefinedObject};
use crate::framework::resource::ResourceUpdate;
use crate::framework::transition::{PowerState, Transition, infer_pending_start};
use crate::libvirt::{ObjectHandle, PoolHandle};
use crate::xml;

struct PoolUpdater<'a> {
    operation: &'a Operation<'a>,
    pool: DefinedObject<PoolHandle>,
    may_initialize: bool,
}

pub fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Pool>) -> Result<PlannedUpdate<'a>> {
    let pool = DefinedObject::<PoolHandle>::get_by_id(operation.host, &update.id)?;
    let layers = (update.current.layer.as_ref(), update.desired.extra_xml.as_ref());
    let build_definition = || {
        Definition::from_edit(&pool.persistent_xml, update, layers, |base| {
            let mut base = base.clone();
            xml::patch_element(Pool::SCHEMA, &update.diff.from, &update.diff.to, &mut base);
            apply_type_defaults(operation.host, base)
        })
    };
    let definition = update.diff.has_impact(ChangeImpact::Restart).then(build_definition).transpose()?;
    let is_start_pending = definition
        .as_ref()
        .is_some_and(|new| infer_pending_start(update, update.current.running, &pool.persistent_xml, &new.xml));
    let transition = PowerState::new(pool.handle.is_running()?, is_start_pending)
        .choose_transition(update.get_changed_input(Pool::KEYS.running), definition.is_some());
    let mut plan = plan_steps(definition, transition);
    lifecycle::add_autostart_step(&mut plan, update.get_changed_input(Pool::KEYS.autostart), |updater| {
        &updater.pool.handle
    });
    Ok(plan.with_state(PoolUpdater { operation, pool, may_initialize: update.desired.initialize }))
}

fn plan_steps<'a>(definition: Option<Definition>, transition: Transition) -> UpdatePlan<'a, PoolUpdater<'a>> {
    let mut plan = UpdatePlan::<PoolUpdater>::default();
    if let Some(definition) = definition {
        plan.add_step("define", move |updater| definition.define_object::<PoolHandle>(updater.operation).map(drop));
    }
    match transition {
        Transition::Restart => {
            plan.add_restart_step("stop", PoolUpdater::stop_for_restart, PoolUpdater::restore_pool);
            // Until the pool has stopped, only the previous state shows the next run that a restart is required.
            plan.add_commit();
            plan.add_restart_step("start", PoolUpdater::start_pool, PoolUpdater::restore_pool);
        }
        Transition::Stop => plan.add_step("stop", |updater| updater.pool.handle.force_stop_object()),
        Transition::Start => plan.add_step("start", PoolUpdater::start_pool),
        Transition::StayRunning | Transition::StayStopped => {}
    }
    plan
}

impl PoolUpdater<'_> {
    fn stop_for_restart(&mut self) -> Result<()> {
        self.operation.set_start_pending();
        self.pool.handle.force_stop_object()
    }

    fn start_pool(&mut self) -> Result<()> {
        power::start_pool(&self.pool.handle, self.may_initialize)
    }

    fn restore_pool(&mut self) -> Result<()> {
        let pool = PoolHandle::define_xml(self.operation.host, &self.pool.persistent_xml)?;
        if pool.is_running()? { Ok(()) } else { pool.start_object() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::xml::Element;

    #[test]
    fn only_a_restart_records_partial_state() {
        let list_steps = |transition| plan_steps(Some(Element::new("pool").into()), transition).list_step_names();
        assert_eq!(list_steps(Transition::Restart), "define stop commit start");
        assert_eq!(list_steps(Transition::Start), "define start");
        assert_eq!(list_steps(Transition::Stop), "define stop");
        assert_eq!(list_steps(Transition::StayStopped), "define");
    }
}
