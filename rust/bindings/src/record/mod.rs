//! The recorder's hot paths. No lock here is ever held across a call into Python, which could run anything.

mod graph;
mod journal;
mod sentinel;
mod signals;
mod sink;
mod stack;
mod tracer;

use pyo3::prelude::*;

pub use graph::walk_graph;
pub use journal::Journal;
pub use tracer::Tracer;

#[pyfunction]
pub fn is_communication_error(name: &str, message: &str) -> bool {
    tracediff_core::model::is_communication_error(name, message)
}

/// Nothing that these locks guard is left half-changed by a panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
