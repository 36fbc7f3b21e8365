//! Compares the backward passes that two ranks ran at the same point of a step.

use std::collections::{BTreeMap, BTreeSet};

use super::SharedHistory;
use super::history::Stretch;
use crate::model::{CallRef, EventLog, InTrace, MarkKind, Point, Role, sorted};

const MOST_PASSES_IN_A_STRETCH: usize = 4096;

/// A backward pass, with those that reentrant checkpointing nests in it.
#[derive(Default)]
struct BackwardPass<'a> {
    start: usize,
    end: Option<usize>,
    parameters: BTreeSet<&'a str>,
    nodes: BTreeMap<&'a str, u32>,
    step: u32,
}

/// How many autograd nodes of one type each of the two passes has.
pub struct NodeCounts {
    pub name: String,
    pub short: u32,
    pub full: u32,
}

/// What one rank's backward pass lacks that another's has.
pub struct Shortfall {
    pub parameters: Vec<String>,
    pub nodes: Vec<NodeCounts>,
    /// Its forward pass was shorter too. Otherwise, as far as is known, an output was computed and
    /// then not used.
    pub forward_was_shorter: bool,
    pub step: u32,
}

/// `full` is a call made for a backward pass. `None` if `short` ran no such pass, or one that lacks
/// nothing.
pub fn shortfall(history: &SharedHistory, short: Point, full: CallRef) -> Option<Shortfall> {
    let job = history.job;
    let (ours, theirs) = (
        passes_in(&history.last_stretch(short)?),
        passes_in(&history.last_stretch(full)?),
    );
    let site = job.call(full).site();
    let reference = theirs
        .last()
        .filter(|pass| pass.end.is_none() || site.is_within(Role::ZeroReduction))?;
    // A pass that is still running, but at no call, may yet get there.
    let pass = ours
        .get(theirs.len() - 1)
        .filter(|pass| pass.end.is_some() || short.call().is_some())?;
    if pass.nodes.is_empty() || reference.nodes.is_empty() {
        return None;
    }
    let nodes = unequal_counts(pass, reference);
    // A reduction after the pass also takes what earlier passes have accumulated.
    let is_accumulated = |name: &str| {
        reference.end.is_some() && ours.iter().any(|pass| pass.parameters.contains(name))
    };
    let unreached = reference
        .parameters
        .difference(&pass.parameters)
        .filter(|name| !is_accumulated(name));
    let parameters: Vec<String> = unreached.map(|&name| name.to_owned()).collect();
    let lacks_the_caller = nodes
        .iter()
        .any(|counts| counts.name == site.autograd_node && counts.short < counts.full);
    let forward =
        forward_nodes(job.log(short.trace())?, pass).zip(forward_nodes(job.log(full)?, reference));
    (!parameters.is_empty() || lacks_the_caller).then_some(Shortfall {
        parameters,
        nodes,
        forward_was_shorter: forward.is_some_and(|(ours, theirs)| ours < theirs),
        step: pass.step,
    })
}

fn unequal_counts(short: &BackwardPass, full: &BackwardPass) -> Vec<NodeCounts> {
    let count = |pass: &BackwardPass, name: &str| pass.nodes.get(name).copied().unwrap_or(0);
    let names = sorted(short.nodes.keys().chain(full.nodes.keys()).copied());
    let counts = names.into_iter().map(|name| NodeCounts {
        name: name.into(),
        short: count(short, name),
        full: count(full, name),
    });
    counts
        .filter(|counts| counts.short != counts.full)
        .collect()
}

/// How many nodes the forward pass before it made.
fn forward_nodes(log: &EventLog, pass: &BackwardPass) -> Option<u64> {
    log.marks_in(0..pass.start)
        .rev()
        .find_map(|(_, mark)| match mark.kind {
            MarkKind::ForwardEnd { autograd_nodes } if autograd_nodes > 0 => Some(autograd_nodes),
            _ => None,
        })
}

/// The passes that were still running when a stretch began, or began in it.
fn passes_in<'a>(Stretch { log, range }: &Stretch<'a>) -> Vec<BackwardPass<'a>> {
    let mut passes: Vec<BackwardPass> = Vec::new();
    let mut depth = 0u32;
    for (position, mark) in log.marks_in(0..range.end) {
        match mark.kind {
            MarkKind::Backward(_) => {
                if depth == 0 {
                    passes.retain(|pass| pass.end > Some(range.start));
                    passes.push(BackwardPass {
                        start: position,
                        step: mark.step,
                        ..BackwardPass::default()
                    });
                }
                depth += 1;
            }
            MarkKind::BackwardEnd if depth > 0 => {
                depth -= 1;
                if let Some(pass) = passes.last_mut().filter(|_| depth == 0) {
                    pass.end = Some(position);
                }
            }
            _ => {}
        }
    }
    passes.retain(|pass| pass.end.is_none_or(|end| end > range.start));
    passes.truncate(MOST_PASSES_IN_A_STRETCH);
    for pass in &mut passes {
        for (_, mark) in log.marks_in(pass.start..pass.end.unwrap_or(range.end)) {
            let MarkKind::Backward(graph) = mark.kind else {
                continue;
            };
            pass.parameters
                .extend(log.graphs[graph].parameters.iter().map(String::as_str));
            for (name, count) in &log.graphs[graph].nodes {
                *pass.nodes.entry(name).or_default() += count;
            }
        }
    }
    passes
}
