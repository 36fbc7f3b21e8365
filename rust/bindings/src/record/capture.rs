//! What a CUDA graph holds: the calls and marks that each replay issues.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use tracediff_core::journal::{
    EncodedGraph, EncodedSignature, EncodedSite, MarkKind, Purpose, Site, Writer,
};

use super::lock;

pub enum Captured {
    Call {
        group: u32,
        signature: EncodedSignature,
        purpose: Option<Purpose>,
        module: String,
        autograd_node: String,
    },
    Mark {
        kind: MarkKind,
        site: Arc<EncodedSite>,
        detail: u64,
    },
    Backward {
        site: Arc<EncodedSite>,
        graph: Arc<EncodedGraph>,
    },
}

/// The `seq` of a replay's last collective on each group, and its very last call if that is one.
pub type Replayed = (BTreeMap<u32, u32>, Option<(u32, u32)>);

#[pyclass(frozen, module = "tracediff._core")]
#[derive(Default)]
pub struct Capture(Mutex<Vec<Captured>>);

impl Capture {
    pub fn push(&self, captured: Captured) {
        lock(&self.0).push(captured);
    }

    /// Writes all that the graph holds. Its calls are made from `here`, and torch gives them no
    /// number.
    pub fn replay(&self, writer: &mut Writer, here: &Site) -> io::Result<Replayed> {
        let (mut latest, mut last) = Replayed::default();
        for captured in lock(&self.0).iter() {
            match captured {
                Captured::Call {
                    group,
                    signature,
                    purpose,
                    module,
                    autograd_node,
                } => {
                    let site = Site {
                        stack: here.stack.clone(),
                        purpose: purpose.clone(),
                        module,
                        autograd_node,
                        ..Site::default()
                    };
                    let seq = writer.call(*group, signature, &EncodedSite::from(&site), None)?;
                    last = (!signature.op.is_transfer()).then_some((*group, seq));
                    latest.extend(last);
                }
                Captured::Mark { kind, site, detail } => writer.mark(*kind, site, *detail)?,
                Captured::Backward { site, graph } => writer.backward(site, graph)?,
            }
        }
        Ok((latest, last))
    }
}

#[pymethods]
impl Capture {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}
