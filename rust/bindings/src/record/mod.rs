//! The recorder's hot paths. No lock here is ever held across a call into Python, which could run
//! anything.

mod arguments;
mod call_watch;
mod capture;
mod context;
mod graph;
mod interpreter;
mod journal;
mod main_thread;
mod private;
mod repeats;
mod route;
mod sentinel;
mod shared_memory;
mod signals;
mod sink;
mod stack;
mod tap;
mod tracer;
mod trial;
mod values;
mod waits;

use std::sync::atomic::{AtomicUsize, Ordering};

use pyo3::prelude::*;

pub use call_watch::{stop_watching_for_call, take_call_seen, watch_for_call};
pub use capture::Capture;
pub use graph::{Graph, walk_graph};
pub use journal::Journal;
pub use main_thread::main_thread_has_run;
pub use private::dispatcher::{is_in_python_kernel, register_native_kernel};
pub use private::library_frames::{start_skipping_libraries, stop_skipping_libraries};
pub use repeats::latest_native_call;
pub use route::HookCount;
pub use shared_memory::{new_memory_file, write_backlog};
pub use stack::SavedStack;
pub use tap::Tap;
pub use tracer::Tracer;
pub use trial::holds_in_a_copy;
pub use values::{own_attributes, read_variable};
pub use waits::TimedWait;

#[pyfunction]
pub fn is_communication_error(name: &str, message: &str) -> bool {
    tracediff_core::is_communication_error(name, message)
}

/// Whether a function of this name is a collective.
#[pyfunction]
pub fn is_collective(name: &str) -> bool {
    let op = tracediff_core::Op::parse(name);
    op != tracediff_core::Op::Other && !op.is_transfer() && !op.is_creation()
}

/// Nothing that these locks guard is left half-changed by a panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A number that no other thread has had. `thread::current` costs several times as much.
fn this_thread() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

/// Adds a word to a hash.
fn mix(hash: u64, word: u64) -> u64 {
    let wide = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
    (wide as u64 ^ (wide >> 64) as u64).wrapping_add(1)
}
