//! What Python says that a call is for.

use pyo3::prelude::*;
use pyo3::types::PyString;
use tracediff_core::journal::{EncodedSite, Purpose, Site};

use super::capture::Capture;
use super::journal::Journal;
use super::private::frames::Slot;
use super::repeats::{DependsOn, Repeats};
use super::stack::{KnownStack, SavedStack};

/// The attributes of `tracediff._record.context.Context`.
#[derive(FromPyObject)]
pub struct Context<'py> {
    pub bucket_of: Option<(usize, u32)>,
    used_parameters_of: Option<u32>,
    fsdp_unit: Option<String>,
    pub module: String,
    pub autograd_node: String,
    key: Option<(Bound<'py, PyAny>, u32, String, String)>,
    varies: bool,
    decided_by: Option<(Bound<'py, PyAny>, Bound<'py, PyString>)>,
    outer_stack: Option<Bound<'py, SavedStack>>,
    pub capture: Option<Bound<'py, Capture>>,
}

impl Context<'_> {
    pub fn depends_on(&self, device: &str) -> PyResult<DependsOn> {
        Ok(match &self.decided_by {
            _ if !self.varies => DependsOn::Nothing,
            Some((code, name)) => {
                Slot::of(code, name)?.map_or(DependsOn::Unknown, DependsOn::Variable)
            }
            // A bucket is checked for NaN, and on a GPU only Python can do that without waiting.
            None if self.used_parameters_of.is_some()
                || (self.bucket_of.is_some() && device == "cpu") =>
            {
                DependsOn::Position
            }
            None => DependsOn::Unknown,
        })
    }

    /// It counts a bucket, so it is called once.
    pub fn purpose(&self, repeats: &Repeats) -> Option<Purpose> {
        let bucket = self.bucket_of.map(|(id, model)| Purpose::DdpBucket {
            index: repeats.count_bucket(id),
            model,
        });
        let used = self
            .used_parameters_of
            .map(|model| Purpose::DdpUsedParameters { model });
        bucket.or(used).or(self
            .fsdp_unit
            .clone()
            .map(|name| Purpose::FsdpUnit { name }))
    }

    pub fn encode(
        &self,
        journal: &Journal,
        stack: &KnownStack,
        purpose: Option<Purpose>,
        asynchronous: Option<bool>,
    ) -> PyResult<EncodedSite> {
        let outer = self
            .outer_stack
            .iter()
            .flat_map(|outer| outer.get().0.site().stack);
        let key = match &self.key {
            Some((code, line, variable, value)) => journal
                .files
                .id(code)?
                .map(|file| (file, *line, &**variable, &**value)),
            None => None,
        };
        Ok(EncodedSite::from(&Site {
            stack: stack.site().stack.into_iter().chain(outer).collect(),
            purpose,
            module: &self.module,
            autograd_node: &self.autograd_node,
            key,
            asynchronous,
        }))
    }
}
