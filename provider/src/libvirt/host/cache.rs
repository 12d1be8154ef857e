//! Caches that last for one run.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{Host, HostIdentity};

/// One value for each type and machine. A key without an [`HostIdentity`] applies to all machines.
pub(super) type CacheMap = HashMap<(Option<HostIdentity>, TypeId), Arc<dyn Any + Send + Sync>>;

/// Returns the value in `cache`, calling `initialize` if it is empty. Concurrent callers wait. Errors are not cached.
pub fn get_or_try_init<T: Clone>(cache: &Mutex<Option<T>>, initialize: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut cache = cache.lock();
    let value = cache.take().map_or_else(initialize, Ok)?;
    Ok(cache.insert(value).clone())
}

impl Host<'_> {
    /// This run's single `T` for the machine, shared by all of its URIs.
    pub fn get_cache<T: Any + Default + Send + Sync>(&self) -> Result<Arc<T>> {
        Ok(self.get_or_create_cache(Some(self.get_identity()?)))
    }

    /// This run's single `T` for all hosts. Makes no remote call.
    pub fn get_run_cache<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        self.get_or_create_cache(None)
    }

    /// This run's single semaphore of this `name` for the machine.
    pub fn get_semaphore(&self, name: &'static str, permit_count: usize) -> Result<Arc<Semaphore>> {
        let semaphores = self.get_cache::<Mutex<HashMap<&str, Arc<Semaphore>>>>()?;
        Ok(semaphores.lock().entry(name).or_insert_with(|| Arc::new(Semaphore::new(permit_count))).clone())
    }

    fn get_or_create_cache<T: Any + Default + Send + Sync>(&self, machine: Option<HostIdentity>) -> Arc<T> {
        let key = (machine, TypeId::of::<T>());
        let cache = self.registry.0.lock().caches.entry(key).or_insert_with(|| Arc::new(T::default())).clone();
        cache.downcast().expect("the key contains the `TypeId` of `T`")
    }
}
