//! Where a group's calls on one type of device go, and which numbers torch gives them.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use pyo3::prelude::*;
use tracediff_core::Op;

use super::arguments::{Steps, apply};
use super::private::dispatcher;

/// Follows the count that the Flight Recorder's hook keeps for a group, over all its backends.
#[pyclass(frozen, module = "tracediff._core")]
pub struct HookCount(AtomicU32);

#[pymethods]
impl HookCount {
    #[new]
    fn new(count: u32) -> Self {
        Self(count.into())
    }
}

/// The attributes of `tracediff._record.groups.Route`.
#[derive(FromPyObject)]
pub struct Route {
    pub group_id: u32,
    pub group_size: usize,
    pub backend: String,
    pub device: String,
    hook_count: Option<Py<HookCount>>,
    backend_count: Steps,
    native_count: Option<(usize, usize)>,
    /// Python forgets all routes before the group at this address is freed.
    pub group_address: usize,
}

fn following(issued: u64) -> u32 {
    (issued % (1 << 31)) as u32 + 1
}

impl Route {
    /// Whether `native_backend_seq` gives all that is known.
    pub fn is_native(&self) -> bool {
        self.hook_count.is_some() || self.native_count.is_some() || self.backend_count.is_empty()
    }

    /// The number that torch is about to give the call.
    pub fn native_backend_seq(&self, op: Op) -> Option<u32> {
        match &self.hook_count {
            _ if op.is_transfer() => None,
            // This is the one collective that the hook does not count.
            Some(_) if op == Op::MonitoredBarrier => None,
            Some(count) => Some(count.get().0.fetch_add(1, Relaxed).wrapping_add(1)),
            // SAFETY: Python has checked the backend's class, and its group is in use.
            None => self
                .native_count
                .map(|addresses| following(unsafe { dispatcher::backend_count(addresses) })),
        }
    }

    /// The same, for any route.
    pub fn backend_seq(&self, op: Op, group: &Bound<PyAny>) -> PyResult<Option<u32>> {
        if self.is_native() || op.is_transfer() {
            return Ok(self.native_backend_seq(op));
        }
        Ok(Some(following(
            apply(&self.backend_count, group)?.extract()?,
        )))
    }
}
