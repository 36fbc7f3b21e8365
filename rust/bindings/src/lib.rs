//! `tracediff._core`: converts arguments, releases the GIL, and hands out Arrow tables.

#![expect(
    clippy::needless_pass_by_value,
    clippy::unused_self,
    reason = "PyO3 hands arguments over by value, and a method needs its receiver"
)]

mod analysis;
mod arrow;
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
    use crate::record::{
        Capture, Graph, Journal, SavedStack, Tap, Tracer, is_collective, is_communication_error,
        main_thread_has_run, own_attributes, start_skipping_libraries, stop_skipping_libraries,
        stop_watching_for_call, take_call_seen, walk_graph, watch_for_call,
    };
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
