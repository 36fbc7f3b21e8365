//! `tracediff._core`: converts arguments, releases the GIL, and hands out Arrow tables.

#![expect(
    clippy::needless_pass_by_value,
    clippy::unused_self,
    reason = "PyO3 hands arguments over by value, and a method needs its receiver"
)]

mod analysis;
mod arrow;
mod compare;
mod privacy;
mod record;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(
    tracediff,
    TracediffError,
    PyException,
    "The root of every error that tracediff raises."
);

#[pymodule]
mod _core {
    #[pymodule_export]
    use super::TracediffError;
    #[pymodule_export]
    use crate::analysis::{
        Analysis, ReadResult, Watcher, discover, is_users_file, manual, ranges, ras_processes,
    };
    #[pymodule_export]
    use crate::arrow::Table;
    #[pymodule_export]
    use crate::compare::Comparison;
    #[pymodule_export]
    use crate::privacy::{is_plain_name, names_a_secret, readers_of, redact_source};
    #[pymodule_export]
    use crate::record::{
        Capture, Graph, HookCount, Journal, SavedStack, Tap, TimedWait, Tracer, holds_in_a_copy,
        is_collective, is_communication_error, is_in_python_kernel, latest_native_call,
        main_thread_has_run, new_memory_file, own_attributes, read_variable,
        register_native_kernel, start_skipping_libraries, stop_skipping_libraries,
        stop_watching_for_call, take_call_seen, walk_graph, watch_for_call, write_backlog,
    };
    #[pymodule_export]
    const BACKLOG_BYTES: usize = tracediff_core::journal::BACKLOG_BYTES;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
