//! The core's rules for what may be kept.

use std::path::PathBuf;

use pyo3::prelude::*;
use tracediff_core::privacy;

#[pyfunction]
pub fn redact_source(source: &str) -> String {
    privacy::redact_source(source)
}

#[pyfunction]
pub fn is_plain_name(text: &str) -> bool {
    privacy::is_plain_name(text)
}

#[pyfunction]
pub fn names_a_secret(name: &str) -> bool {
    privacy::names_a_secret(name)
}

#[pyfunction]
pub fn readers_of(file: PathBuf, copy: PathBuf) -> u32 {
    privacy::readers_of(&file, &copy)
}
