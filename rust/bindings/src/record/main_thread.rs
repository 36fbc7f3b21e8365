//! Tells a main thread that is held in one native call from one that keeps coming back to a line.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;

static IS_ASKED: AtomicBool = AtomicBool::new(false);

extern "C" fn answer(_: *mut c_void) -> c_int {
    IS_ASKED.store(false, Ordering::Relaxed);
    0
}

/// Whether the main thread has run Python since this was last called.
#[pyfunction]
pub fn main_thread_has_run() -> bool {
    let has_run = !IS_ASKED.swap(true, Ordering::Relaxed);
    // SAFETY: the function only stores to an atomic, and Python never unloads an extension.
    if has_run && unsafe { pyo3::ffi::Py_AddPendingCall(Some(answer), std::ptr::null_mut()) } != 0 {
        IS_ASKED.store(false, Ordering::Relaxed);
    }
    has_run
}
