//! Comparing the numbers of two runs.

use std::path::PathBuf;

use pyo3::prelude::*;
use tracediff_core::compare;
use tracediff_core::read::{self, Depth};

use crate::analysis::{json, supervised};
use crate::arrow::Table;

#[pyclass(frozen, module = "tracediff._core")]
pub struct Comparison(compare::Comparison);

#[pymethods]
impl Comparison {
    #[new]
    fn new(py: Python, before: PathBuf, after: PathBuf, threads: Option<usize>) -> PyResult<Self> {
        let compared = supervised(py, threads, None, move |progress| {
            let side = |path: PathBuf| {
                let files = read::discover(std::slice::from_ref(&path))?;
                let found = read::read_files(".".as_ref(), &files, Depth::Numbers, progress)?;
                Ok::<_, tracediff_core::Error>((found, path.to_string_lossy().into_owned()))
            };
            Ok(compare::Comparison::new([side(before)?, side(after)?]))
        });
        compared.map(Self)
    }

    fn report(&self) -> String {
        json(&self.0.report)
    }

    fn table(&self, py: Python) -> Table {
        py.detach(|| Table::new(self.0.table()))
    }
}
