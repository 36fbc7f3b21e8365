//! Passes over a data loader in which the ranks together did not read each sample once.

use std::collections::BTreeSet;

use super::words::plural;
use super::{Case, Verdict, causes};
use crate::report::{Finding, Role, Severity};
use crate::views::samples::passes;

/// Only notes: padding and dropping are what samplers are meant to do, and a dataset may be a shard already.
pub fn check(case: &Case, verdict: &mut Verdict) {
    let mut told = BTreeSet::new();
    for pass in passes(case).into_iter().filter(|_| !verdict.has_error()).collect::<Vec<_>>() {
        let Some((length, tally)) = pass.dataset_length.zip(pass.tally).filter(|_| pass.samples.len() > 1) else {
            continue;
        };
        let samples = |count: u64| plural(count as usize, "sample");
        let (variant, what) = match () {
            _ if tally.read_by_all == length => {
                ("unsharded", format!("every rank read all {}, unless each has a dataset of its own", samples(length)))
            }
            _ if tally.repeated > 0 => {
                ("repeated", format!("the ranks read {} of {length} more than once", samples(tally.repeated)))
            }
            _ if tally.dropped > 0 => ("dropped", format!("no rank read {} of {length}", samples(tally.dropped))),
            _ => continue,
        };
        if length > 0 && told.len() < 4 && told.insert((pass.place.clone(), variant)) {
            let mut finding =
                Finding::new("sample-coverage", Severity::Note, format!("in a pass over a DataLoader, {what}"));
            finding.variant = variant;
            finding.causes = pass.place.iter().map(|line| causes::plain(&line.file, line.line, Role::Call)).collect();
            verdict.findings.push(finding);
        }
    }
}
