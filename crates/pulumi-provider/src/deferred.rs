//! Cleanups that must wait until the engine has stored a response. The protocol does not confirm that.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

pub(crate) type Cleanup = Box<dyn FnOnce() + Send>;

/// Locked while its cleanup runs, so that a second caller waits for it.
type Slot = Arc<Mutex<Option<Cleanup>>>;

const DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct DeferredCleanups(Mutex<Vec<Slot>>);

async fn run_once(slot: Slot) {
    let _ = spawn_blocking(move || slot.lock().take().map(|cleanup| cleanup())).await;
}

impl DeferredCleanups {
    /// Runs `cleanup` after `DELAY`, unless [`Self::run_pending`] comes first.
    pub fn add_cleanup(&self, cleanup: Cleanup) {
        let slot = Arc::new(Mutex::new(Some(cleanup)));
        self.0.lock().push(slot.clone());
        tokio::spawn(async {
            sleep(DELAY).await;
            run_once(slot).await;
        });
    }

    /// For the phases that follow the engine's updates: its deletes, and its shutdown.
    pub async fn run_pending(&self) {
        let slots = std::mem::take(&mut *self.0.lock());
        for slot in slots {
            run_once(slot).await;
        }
    }
}
