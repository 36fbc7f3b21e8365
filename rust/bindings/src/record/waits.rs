//! Records each wait for a call.

use std::cell::Cell;
use std::time::Instant;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::repeats;

thread_local! {
    /// The group and the `seq` of this thread's last call, if its caller is about to wait for it.
    static AWAITED: Cell<Option<(u32, u32)>> = const { Cell::new(None) };
}

pub fn note_call(group: u32, seq: Option<u32>, asynchronous: Option<bool>) {
    AWAITED.set(
        seq.filter(|_| asynchronous == Some(false))
            .map(|seq| (group, seq)),
    );
}

/// Takes the place of `Work.wait`.
#[pyclass(frozen, module = "tracediff._core")]
pub struct TimedWait {
    #[pyo3(get, name = "__wrapped__")]
    original: Py<PyAny>,
}

#[pymethods]
impl TimedWait {
    #[new]
    fn new(original: Py<PyAny>) -> Self {
        Self { original }
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (began, call) = (Instant::now(), AWAITED.take());
        let result = self
            .original
            .bind(arguments.py())
            .call(arguments, keywords)?;
        if let Some(current) = repeats::current() {
            current
                .sink
                .with(|writer| writer.waited(began.elapsed(), call));
        }
        Ok(result)
    }

    /// Such as its name and its documentation.
    fn __getattr__(&self, py: Python, name: &str) -> PyResult<Py<PyAny>> {
        self.original.getattr(py, name)
    }
}
