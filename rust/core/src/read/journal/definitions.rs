//! What the ids and slots in a journal's records stand for.

use rustc_hash::FxHashMap;

use crate::journal::wire::{self, Definition};
use crate::model::{
    Frame, Graph, GraphId, Interner, Line, LoopKey, Signature, SignatureId, Site, SiteId, Text,
};

/// Each method gives `None` for what was never defined, or makes no sense.
#[derive(Clone, Default)]
pub struct Definitions {
    pub signatures: Interner<SignatureId, Signature>,
    pub sites: Interner<SiteId, Site>,
    pub graphs: Interner<GraphId, Graph>,
    signature_slots: FxHashMap<u32, SignatureId>,
    site_slots: FxHashMap<u32, SiteId>,
    graph_slots: FxHashMap<u32, GraphId>,
    /// Each file's path, and whether it is the user's.
    files: FxHashMap<u32, (Text, bool)>,
}

impl Definitions {
    pub fn define(&mut self, slot: u32, kind: Definition, bytes: &[u8]) -> Option<()> {
        match kind {
            Definition::Signature => {
                let signature: wire::Signature = postcard::from_bytes(bytes).ok()?;
                self.signature_slots
                    .insert(slot, self.signatures.id(signature.into()));
            }
            Definition::Graph => {
                let graph: wire::Graph = postcard::from_bytes(bytes).ok()?;
                self.graph_slots.insert(slot, self.graphs.id(graph.into()));
            }
            Definition::Site | Definition::TextSite => {
                let site = match kind {
                    Definition::Site => postcard::from_bytes(bytes).ok()?,
                    _ => wire::version2::text_site(bytes)?,
                };
                let site = self.resolve(&site)?;
                self.site_slots.insert(slot, self.sites.id(site));
            }
        }
        Some(())
    }

    /// Returns the path as it is shared.
    pub fn define_file(&mut self, id: u32, path: &str, user: bool) -> Text {
        self.files
            .entry(id)
            .or_insert_with(|| (path.into(), user))
            .0
            .clone()
    }

    pub fn signature(&self, slot: u32) -> Option<SignatureId> {
        self.signature_slots.get(&slot).copied()
    }

    pub fn site(&self, slot: u32) -> Option<SiteId> {
        self.site_slots.get(&slot).copied()
    }

    pub fn graph(&self, slot: u64) -> Option<GraphId> {
        self.graph_slots.get(&slot.try_into().ok()?).copied()
    }

    pub fn stack(&self, site: u32) -> Option<Vec<Frame>> {
        Some(self.sites.get(self.site(site)?).stack.clone())
    }

    pub fn line(&self, file: u32, line: u32) -> Option<Line> {
        Some(Line {
            file: self.files.get(&file)?.0.clone(),
            line,
        })
    }

    fn frame(&self, (file, line, function): (u32, u32, &str)) -> Option<Frame> {
        let (file, user) = self.files.get(&file)?.clone();
        Some(Frame {
            file,
            line,
            function: function.into(),
            user,
        })
    }

    fn key(&self, (file, line, variable, value): (u32, u32, &str, &str)) -> Option<LoopKey> {
        Some(LoopKey {
            at: self.line(file, line)?,
            variable: variable.into(),
            value: value.into(),
        })
    }

    fn resolve(&self, site: &wire::Site) -> Option<Site> {
        Some(Site {
            stack: site
                .stack
                .iter()
                .map(|&frame| self.frame(frame))
                .collect::<Option<_>>()?,
            purpose: site.purpose.clone().map(Into::into),
            asynchronous: site.asynchronous,
            module: site.module.into(),
            autograd_node: site.autograd_node.into(),
            key: site.key.and_then(|key| self.key(key)),
        })
    }
}
