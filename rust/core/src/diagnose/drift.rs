//! Replicas that come apart without any error.

use std::collections::BTreeMap;

use super::words::{listed, plural};
use super::{Case, Verdict, causes};
use crate::model::*;
use crate::report::{Finding, Role, Severity, Side};

/// An optimizer step on DDP's parameters, whose latest gradients no collective has touched.
pub fn check_reductions(case: &Case, verdict: &mut Verdict) {
    if verdict.has_error() || case.job.world_size < Some(2) {
        return;
    }
    let unreduced: Vec<(usize, Vec<&Mark>)> = case
        .job
        .everyone()
        .map(|who| (who, unreduced_steps(case.trace(who))))
        .filter(|(_, steps)| !steps.is_empty())
        .collect();
    let Some((who, steps)) = unreduced.iter().min_by_key(|(_, steps)| steps[0].step) else { return };
    let ranks = case.job.ranks(unreduced.iter().map(|(who, _)| *who));
    let alike = ranks.len() == case.job.traces.len();
    let subject = if alike { "every rank".into() } else { named(&ranks) };
    let summary = format!(
        "{subject} stepped the optimizer on gradients that DDP had not reduced, first in step {}",
        steps[0].step
    );
    let mut finding = Finding::new("unreduced-gradients", Severity::Warning, summary);
    *(if alike { &mut finding.suspect_ranks } else { &mut finding.culprit_ranks }) = ranks;
    finding.step = Some(steps[0].step);
    finding.details.push(format!("this happened in {} on rank {}", plural(steps.len(), "step"), case.job.rank(*who)));
    let site = &case.trace(*who).stream.sites[steps[0].site as usize];
    finding.causes =
        site.user_frames().take(1).map(|frame| causes::plain(&frame.file, frame.line, Role::Call)).collect();
    verdict.findings.push(finding);
}

fn unreduced_steps(trace: &Trace) -> Vec<&Mark> {
    let Some(story) = trace.story.as_ref().filter(|story| !story.setup.comm_hook) else { return Vec::new() };
    let mut steps: Vec<&Mark> = Vec::new();
    let (mut unreduced, mut averaged) = (false, 0u64);
    for event in &story.events {
        match *event {
            Event::Call(call) if matches!(trace.signature(call).op, Op::AllReduce | Op::ReduceScatter) => {
                let own = trace.site(call).purpose.is_empty();
                let elements = total_elements(trace.signature(call).payload());
                // A scalar that the user reduces is a loss or a metric.
                unreduced &= own && elements <= 1;
                // Local SGD steps alone on purpose, and then averages as much data as the model holds.
                averaged += if own && elements > 1 { elements } else { 0 };
                if steps.last().is_some_and(|step| 2 * averaged >= step.detail) {
                    return Vec::new();
                }
            }
            Event::Mark(mark) => match &story.marks[mark as usize] {
                mark if mark.kind == MarkKind::Backward => unreduced |= story.graphs[mark.detail as usize].replicated,
                mark if mark.kind == MarkKind::Step && mark.detail > 0 => {
                    steps.extend(std::mem::take(&mut unreduced).then_some(mark));
                    averaged = 0;
                }
                _ => {}
            },
            _ => {}
        }
    }
    steps
}

/// Each parameter's name and checksum.
type Version<'a> = &'a [(String, u32)];

/// The first step and parameter at which checksums of replicated parameters differ.
pub fn check_checksums(case: &Case, verdict: &mut Verdict) {
    let mut rounds: BTreeMap<(u32, &str), BTreeMap<Version, Vec<usize>>> = BTreeMap::new();
    for who in case.job.everyone() {
        for sums in case.trace(who).story.iter().flat_map(|story| &story.checksums) {
            rounds.entry((sums.step, &sums.group)).or_default().entry(&sums.parameters).or_default().push(who);
        }
    }
    let Some((&(step, group), values)) = rounds.iter().find(|(_, values)| values.len() > 1) else { return };
    let mut sides: Vec<(Version, &Vec<usize>)> = values.iter().map(|(sums, whos)| (*sums, whos)).collect();
    sides.sort_by_key(|(_, whos)| (std::cmp::Reverse(whos.len()), whos[0]));
    let differs = |index: usize| sides.iter().any(|(sums, _)| sums.get(index) != sides[0].0.get(index));
    let names: Vec<&str> =
        (0..sides[0].0.len()).filter(|&index| differs(index)).map(|index| sides[0].0[index].0.as_str()).collect();
    let others = case.job.ranks(sides[1..].iter().flat_map(|(_, whos)| whos.iter().copied()));
    let summary = format!("replicas of {} differ after step {step}", listed(&names, 3));
    let mut finding =
        Finding::new("replica-drift", if verdict.has_error() { Severity::Note } else { Severity::Error }, summary);
    match sides[0].1.len() > others.len() {
        true => finding.culprit_ranks = others,
        false => finding.suspect_ranks = case.job.ranks(sides.iter().flat_map(|(_, whos)| whos.iter().copied())),
    }
    finding.step = Some(step);
    let side = |(index, (_, whos)): (usize, &(_, &Vec<usize>))| Side {
        ranks: case.job.ranks(whos.iter().copied()),
        text: format!("version {}", index + 1),
        location: None,
    };
    finding.sides = sides.iter().enumerate().map(side).collect();
    let agreed = rounds.keys().rfind(|&&(earlier, name)| earlier < step && name == group);
    finding.details.push(agreed.map_or("they differed at the first check".into(), |(earlier, _)| {
        format!("they last agreed after step {earlier}")
    }));
    verdict.findings.push(finding);
}
