//! Compares the backward passes that two ranks ran at the same point of a step.

use std::collections::{BTreeMap, BTreeSet};

use super::History;
use crate::align::Point;
use crate::model::{MarkKind, Story};

/// A backward pass, with those that reentrant checkpointing nests in it.
#[derive(Default)]
struct Pass<'a> {
    start: usize,
    end: Option<usize>,
    parameters: BTreeSet<&'a str>,
    nodes: BTreeMap<&'a str, u32>,
    step: u32,
}

/// What one rank's backward pass lacks that another's has.
pub struct Lack {
    pub parameters: Vec<String>,
    /// A node's name, then how many the lacking rank has, then how many the other has.
    pub nodes: Vec<(String, u32, u32)>,
    /// The forward passes made equally many autograd nodes, so an output was computed and then not used.
    pub same_forward: Option<bool>,
    /// The place of the lacking pass among its rank's events.
    pub began: usize,
    pub step: u32,
}

/// The passes that were still running at `after`, or began between it and `before`.
fn passes(story: &Story, after: usize, before: usize) -> Vec<Pass<'_>> {
    let mut passes: Vec<Pass> = Vec::new();
    let mut depth = 0u32;
    for (position, mark) in story.marks_in(0..before) {
        match mark.kind {
            MarkKind::Backward => {
                if depth == 0 {
                    passes.retain(|pass| pass.end > Some(after));
                    passes.push(Pass { start: position, step: mark.step, ..Pass::default() });
                }
                depth += 1;
            }
            MarkKind::BackwardEnd if depth > 0 => {
                depth -= 1;
                passes.last_mut().into_iter().for_each(|pass| pass.end = (depth == 0).then_some(position));
            }
            _ => {}
        }
    }
    passes.retain(|pass| pass.end.is_none_or(|end| end > after));
    passes.truncate(4096);
    for pass in &mut passes {
        let marks =
            story.marks_in(pass.start..pass.end.unwrap_or(before)).filter(|(_, mark)| mark.kind == MarkKind::Backward);
        for graph in marks.map(|(_, mark)| &story.graphs[mark.detail as usize]) {
            pass.parameters.extend(graph.parameters.iter().map(String::as_str));
            graph.nodes.iter().for_each(|(name, count)| *pass.nodes.entry(name).or_default() += count);
        }
    }
    passes
}

/// `full` is at a call made for its backward pass. `None` if `lacking` ran no such pass, or one that lacks nothing.
pub fn lack(history: &History, lacking: Point, full: Point) -> Option<Lack> {
    let of = |point: Point| {
        let window = history.window(point, 0)?;
        Some(passes(history.story(point.who)?, window.start, window.end))
    };
    let (ours, theirs) = (of(lacking)?, of(full)?);
    let site = history.job.traces[full.who].site(full.call?);
    let reference = theirs.last().filter(|pass| pass.end.is_none() || site.is_zero_bucket())?;
    // A pass that is still running, but at no call, may yet get there.
    let pass = ours.get(theirs.len() - 1).filter(|pass| pass.end.is_some() || lacking.call.is_some())?;
    if pass.nodes.is_empty() || reference.nodes.is_empty() {
        return None;
    }
    let names: BTreeSet<&str> = pass.nodes.keys().chain(reference.nodes.keys()).copied().collect();
    let count = |pass: &Pass, name: &str| pass.nodes.get(name).copied().unwrap_or(0);
    let nodes = names.into_iter().map(|name| (name.to_owned(), count(pass, name), count(reference, name)));
    let nodes: Vec<(String, u32, u32)> = nodes.filter(|(_, ours, theirs)| ours != theirs).collect();
    // A reduction after the pass also takes what earlier passes have accumulated.
    let accumulated = |name: &str| reference.end.is_some() && ours.iter().any(|pass| pass.parameters.contains(name));
    let unreached = reference.parameters.difference(&pass.parameters).filter(|name| !accumulated(name));
    let parameters: Vec<String> = unreached.map(|&name| name.to_owned()).collect();
    let forward_nodes = |point: Point, pass: &Pass| {
        let mut marks = history.story(point.who)?.marks_in(0..pass.start).rev();
        marks.find(|(_, mark)| mark.kind == MarkKind::ForwardEnd && mark.detail > 0).map(|(_, mark)| mark.detail)
    };
    let same_forward =
        forward_nodes(lacking, pass).zip(forward_nodes(full, reference)).map(|(ours, theirs)| ours >= theirs);
    let lacks_caller = nodes.iter().any(|(name, ours, theirs)| *name == site.autograd_node && ours < theirs);
    (!parameters.is_empty() || lacks_caller).then_some(Lack {
        parameters,
        nodes,
        same_forward,
        began: pass.start,
        step: pass.step,
    })
}
