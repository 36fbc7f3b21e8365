//! Some ranks' backward pass left out what makes the others communicate.

use std::collections::BTreeSet;

use super::judge::{self, Judgement};
use super::words::{in_step, listed};
use super::{Case, causes};
use crate::align::Point;
use crate::explain::backward::{Lack, lack};
use crate::explain::{History, partings};
use crate::report::{BackwardDifference, Finding, NodeCount, Role, Severity};

pub fn explain(case: &Case, history: &History, sides: &[Vec<Point>]) -> Option<Finding> {
    // With `find_unused_parameters`, unreached parameters are allowed and explain nothing.
    let lacks = |lacking: Point, full: Point| {
        let allowed = case.trace(lacking.who).story.as_ref()?.setup.find_unused_parameters;
        let by_wrapper = case.trace(full.who).site(full.call?).is_by_wrapper();
        lack(history, lacking, full).filter(|_| !(allowed && by_wrapper))
    };
    let pairs = (0..sides.len().min(8)).flat_map(|full| (0..sides.len().min(8)).map(move |other| (full, other)));
    let mut pairs = pairs.filter(|(full, other)| full != other);
    let (full, lack) = pairs.find_map(|(full, other)| Some((full, lacks(sides[other][0], sides[full][0])?)))?;
    let reference = sides[full][0];
    let others = sides.iter().enumerate().filter(|(index, _)| *index != full).flat_map(|(_, side)| side);
    let lacking: Vec<Point> = others.copied().filter(|&point| lacks(point, reference).is_some()).collect();
    // A wrapper needs a gradient for every parameter, so who lacks one is wrong however many they are.
    let by_wrapper = case.trace(reference.who).site(reference.call?).is_by_wrapper();
    let judgement = if by_wrapper && !lack.parameters.is_empty() && lacks(reference, lacking[0]).is_none() {
        Judgement::against(lacking.clone(), sides[full].clone())
    } else {
        let mut two = [lacking.clone(), sides[full].clone()];
        two.sort_by_key(|side| std::cmp::Reverse(side.len()));
        judge::judge(case, history, &two, 0)
    };
    let step = case.step(reference).map(|_| lack.step);
    let graphs = if judgement.decided { "a different backward graph" } else { "different backward graphs" };
    let summary = format!("{} ran {graphs}{}", causes::subject(case, &judgement), in_step(step));
    let mut finding = Finding::new("autograd-divergence", Severity::Error, summary);
    judgement.name_ranks(case, &mut finding);
    (finding.collective, finding.step) = (case.collective(reference), step);
    finding.causes = causes::between(case, history, &judgement);
    // An error that follows the short pass, such as DDP's own, is its symptom.
    if partings::catch(history, lacking[0], reference).is_some_and(|catch| catch.position > lack.began) {
        finding.causes.retain(|cause| cause.role != Role::Exception);
    }
    let why = match &lack.parameters[..] {
        _ if !by_wrapper => {
            format!("its graph has no path to {}", case.trace(reference.who).site(reference.call?).autograd_node)
        }
        [] => "its graph is smaller".into(),
        parameters => format!("{} got no gradient", listed(parameters, 4)),
    };
    let instead = match lacking[0].call {
        Some(call) => format!("went on to {}", case.call_text(lacking[0].who, call)),
        None => case.ending_text(lacking[0].who),
    };
    finding.sides = vec![
        case.call_side(&sides[full], case.call_text(reference.who, reference.call?)),
        crate::report::Side { location: None, ..case.side(&lacking, format!("never issued it: {why}")) },
        case.side(&lacking, instead),
    ];
    let counts: Vec<String> =
        lack.nodes.iter().map(|(name, ours, theirs)| format!("{name} ({ours}, not {theirs})")).collect();
    if !counts.is_empty() {
        finding.details.push(format!("autograd nodes that differ: {}", listed(&counts, 4)));
    }
    finding.variant = match lack.same_forward {
        _ if !by_wrapper => "collective-in-graph",
        Some(false) => "skipped-in-forward",
        _ => "left-out-of-loss",
    };
    finding.backward = Some(difference(lack, judgement.ours[0] == lacking[0] || !judgement.decided));
    Some(finding)
}

fn difference(lack: Lack, culprit_lacks: bool) -> BackwardDifference {
    let modules: BTreeSet<&str> = lack.parameters.iter().filter_map(|name| Some(name.rsplit_once('.')?.0)).collect();
    let count = |(name, lacking, full)| {
        let (culprit, others) = if culprit_lacks { (lacking, full) } else { (full, lacking) };
        NodeCount { name, culprit, others }
    };
    BackwardDifference {
        modules: modules.into_iter().map(String::from).collect(),
        nodes: lack.nodes.into_iter().map(count).collect(),
        parameters_without_gradient: lack.parameters,
    }
}
