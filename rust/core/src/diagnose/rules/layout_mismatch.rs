//! The ranks' models hold the same parameters or buffers in different orders, and DDP pairs them by
//! order.

use std::collections::BTreeMap;

use crate::diagnose::{Blame, Describe, Draft};
use crate::evidence::chain::{Link, LinkKind};
use crate::evidence::{AlignedJob, largest_first};
use crate::model::{Layout, TraceId};
use crate::report::Severity;
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "layout-mismatch",
    title: "DDP pairs parameters or buffers that have different names",
    meaning: "DDP goes by the order in which a model registered them. If that differs between \
        ranks and the shapes fit, it copies and averages the wrong ones with no error. For \
        parameters this is an error. For buffers, which may hold equal values, it is a warning.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "register them in the same order on every rank; a set of strings has another order in \
        each process, so loop over `sorted(...)` of one",
    example: "
         net, names = Net(), ['low', 'high'] if rank == 1 else ['high', 'low']
        -for name in names:
        +for name in sorted(names):
             net.register_buffer(name, torch.full((2,), len(name)))
         model = DDP(net)
    ",
};

pub struct LayoutMismatch<'a> {
    /// The ranks that have each order, most first.
    sides: Vec<Vec<(TraceId, &'a Layout)>>,
}

pub fn check(job: &AlignedJob) -> Option<LayoutMismatch<'_>> {
    let mut all: BTreeMap<_, BTreeMap<u64, Vec<(TraceId, &Layout)>>> = BTreeMap::new();
    for trace in job.trace_ids() {
        for own in job
            .log(trace)
            .into_iter()
            .flat_map(|log| &log.numbers.layouts)
        {
            let orders = all
                .entry((own.are_buffers, own.replicas, &own.model, own.names))
                .or_default();
            let side = orders.entry(own.order).or_default();
            // Each lap of a journal repeats it.
            if side.last().is_none_or(|&(last, _)| last != trace) {
                side.push((trace, own));
            }
        }
    }
    let mut sides: Vec<_> = all
        .into_values()
        .find(|orders| orders.len() > 1)?
        .into_values()
        .collect();
    sides.sort_by_key(|side| side[0].0);
    Some(LayoutMismatch {
        sides: largest_first(sides),
    })
}

impl Describe for LayoutMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let traces: Vec<Vec<TraceId>> = self
            .sides
            .iter()
            .map(|side| side.iter().map(|&(trace, _)| trace).collect())
            .collect();
        let (usual, odd) = (self.sides[0][0].1, self.sides[1][0].1);
        let (noun, severity) = if odd.are_buffers {
            ("buffer", Severity::Warning)
        } else {
            ("parameter", Severity::Error)
        };
        let index = usual
            .first
            .iter()
            .zip(&odd.first)
            .position(|(a, b)| a.0 != b.0);
        let side = |(traces, side): (&Vec<TraceId>, &Vec<(TraceId, &Layout)>)| {
            let (name, _) = side[0].1.first.get(index?)?;
            Some(sides::without_location(
                job.ranks(traces),
                format!("{noun} number {} is {name}", index? + 1),
            ))
        };
        let line = odd
            .first
            .get(index.unwrap_or(0))
            .and_then(|(_, line)| line.clone());
        let summary = format!(
            "the ranks registered their {noun}s in different orders, so DDP pairs the wrong ones"
        );
        Draft {
            sides: traces.iter().zip(&self.sides).filter_map(side).collect(),
            causes: Vec::from_iter(line.map(|line| Link::new(line, LinkKind::Call))),
            ..Draft::new(severity, summary, &FIX).blaming(job, &Blame::by_majority(&traces))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn only_the_same_names_in_another_order_are_a_fault() {
        let job = |last| {
            Scenario::new(&["a,b", "a,b", last].map(|names| format!("buffers({names}) finished")))
        };
        job("b,a").blames(&PAGE, &[2]);
        job("a,c").is_ok_without(&PAGE);
    }
}
