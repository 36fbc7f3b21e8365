//! An activation that a model declares to be replicated differs between the ranks.

use std::collections::BTreeMap;

use crate::diagnose::{Blame, Describe, Draft};
use crate::evidence::chain::{self, Link, LinkKind};
use crate::evidence::{AlignedJob, largest_first};
use crate::model::{Declaration, Line, TraceId};
use crate::thresholds::{DIFFERING_DECLARATIONS, ROUNDING_ERROR};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "replicated-input",
    title: "An input that is declared to be replicated differs between ranks",
    meaning: "Tensor parallelism takes a layer's input to be the same on every rank of its group, \
        and does not check. If it is not, the layer adds up parts of different inputs. This is a \
        warning, since a model may declare so on purpose to avoid a collective.",
    remedies: &[DRAWN, GIVEN],
};

const DRAWN: Remedy = Remedy {
    heading: "Random numbers flow into it",
    help: "draw with the same seed on the ranks of one tensor-parallel group, or draw on one and \
        broadcast the result",
    example: "",
};

const GIVEN: Remedy = Remedy {
    heading: "Otherwise",
    help: "give the ranks of one tensor-parallel group the same batch, the same random state, and \
        the same weights in the layers that are not parallel",
    example: "
         from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
         mesh = dist.device_mesh.init_device_mesh('cpu', (world,))
         layer = parallelize_module(nn.Linear(8, 6), mesh, ColwiseParallel())
         for step in range(3):
        -    layer(torch.full((2, 8), float(rank == 1)))
        +    layer(torch.full((2, 8), 1.0))
    ",
};

pub struct ReplicatedInput<'a> {
    first: &'a Declaration,
    sides: Vec<Vec<TraceId>>,
    draw: Option<Link>,
}

/// The ranks that had each hash, with the declaration of the first of them.
type Versions<'a> = BTreeMap<u32, (&'a Declaration, Vec<TraceId>)>;

/// By the declaration's number and its step.
type Checks<'a> = BTreeMap<(u32, u32), Versions<'a>>;

pub fn check(job: &AlignedJob) -> Option<ReplicatedInput<'_>> {
    let mut all: BTreeMap<(&Line, u64), Checks> = BTreeMap::new();
    for trace in job.trace_ids() {
        for own in job
            .log(trace)
            .into_iter()
            .flat_map(|log| &log.numbers.declarations)
        {
            let versions = all
                .entry((&own.at, own.replicas))
                .or_default()
                .entry((own.number, own.step))
                .or_default();
            versions
                .entry(own.summary.hash())
                .or_insert((own, Vec::new()))
                .1
                .push(trace);
        }
    }
    let differing = all.into_values().filter_map(|checks| {
        let differing: Vec<_> = checks
            .into_values()
            .filter(differ_by_more_than_rounding)
            .collect();
        let is_habit = differing.len() >= DIFFERING_DECLARATIONS;
        differing.into_iter().next().filter(|_| is_habit)
    });
    let earliest = |versions: &Versions| {
        versions
            .values()
            .map(|(own, _)| (own.step, own.number))
            .min()
    };
    let (declarations, mut sides): (Vec<_>, Vec<_>) =
        differing.min_by_key(earliest)?.into_values().unzip();
    sides.sort();
    let (first, sides) = (declarations[0], largest_first(sides));
    let draw = chain::of_random_draw(job, sides[1][0], &first.at, first.number > 0);
    Some(ReplicatedInput { first, sides, draw })
}

fn differ_by_more_than_rounding(versions: &Versions) -> bool {
    let mut summaries = versions.values().map(|(own, _)| own.summary);
    let first = summaries.next();
    first.is_some_and(|first| {
        summaries.any(|other| first.relative_distance(&other) >= ROUNDING_ERROR)
    })
}

impl Describe for ReplicatedInput<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let summary = "an input that is declared to be replicated differs between its replicas";
        let when = match self.first.number {
            0 => "it differed from the start",
            _ => "it was equal at first, and differed later",
        };
        let remedy = if self.draw.is_some() { &DRAWN } else { &GIVEN };
        let place = Link::new(self.first.at.clone(), LinkKind::Call);
        Draft {
            step: Some(self.first.step),
            details: vec![when.into()],
            causes: self.draw.into_iter().chain([place]).collect(),
            ..Draft::warning(summary, remedy).blaming(job, &Blame::by_majority(&self.sides))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn one_difference_may_be_a_placeholder() {
        let job = |last: [u32; 2]| {
            let script =
                |[a, b]: [u32; 2]| format!("declare(number=0,{a}) declare(number=1,{b}) finished");
            Scenario::new(&[[1, 2], [1, 2], last].map(script))
        };
        job([8, 9]).blames(&PAGE, &[2]).advises(&GIVEN);
        job([8, 2]).is_ok_without(&PAGE);
    }
}
