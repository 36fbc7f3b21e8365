//! An optimizer steps a parameter beside DDP's, and DDP does not know it.

use std::collections::BTreeMap;

use crate::diagnose::{Describe, Draft};
use crate::evidence::chain::{Link, LinkKind};
use crate::evidence::{AlignedJob, replicas};
use crate::model::{Fingerprint, Holders, Op, Role, Round, TraceId, sorted, total_elements};
use crate::thresholds::LARGEST_SCALAR;
use crate::wording::phrases::listed;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "unsynchronised-parameter",
    title: "The optimizer steps a parameter that DDP does not know",
    meaning: "DDP reduces only the gradients of what the model held when it was wrapped, so each \
        rank trains its own copy of any other parameter. This is a warning. It is raised once the \
        copies differ, for a parameter that was added to the model later, or that began equal on \
        all ranks, and not as a matrix of zeros, and shares an optimizer with DDP's.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "make it part of the model before DDP wraps that, or all-reduce its gradient yourself",
    example: "
         net = Net()
        +net.scale = nn.Parameter(torch.ones(()))
        +net.register_forward_hook(lambda net, _, losses: [net.scale * sum(losses)])
         model = DDP(net)
        -net.scale = nn.Parameter(torch.ones(()))
        -net.register_forward_hook(lambda net, _, losses: [net.scale * sum(losses)])
         optimizer = sgd(model)
         for step in range(3):
             sum(model(x * rank)).backward()
             optimizer.step()
    ",
};

pub struct UnsynchronisedParameter<'a> {
    names: Vec<&'a str>,
    traces: Vec<TraceId>,
    /// The first in which it was stepped.
    round: &'a Round,
}

/// A parameter, by its optimizer, the ranks of the DDP beside it, and its name.
type Key<'a> = (Option<u32>, u64, &'a str);
/// Its copies after each number of steps.
type Copies<'a> = BTreeMap<u32, Vec<(TraceId, &'a Round, &'a Fingerprint)>>;

pub fn check(job: &AlignedJob) -> Option<UnsynchronisedParameter<'_>> {
    let mut outside: BTreeMap<Key, Copies> = BTreeMap::new();
    for trace in job.trace_ids() {
        for round in replicas::rounds(job, trace) {
            for (replicas, own) in outside_ddp(job, trace, round) {
                let copies = outside
                    .entry((round.optimizer, replicas, &own.name))
                    .or_default();
                copies
                    .entry(round.number)
                    .or_default()
                    .push((trace, round, own));
            }
        }
    }
    outside.retain(|_, copies| has_parted(copies));
    let first = outside.values().next()?.values().next()?;
    let (trace, round, _) = first[0];
    // A job that communicates by itself may keep them equal enough, or have sharded them.
    let communicates = job.trace(trace).calls().any(|call| {
        let site = call.site();
        call.step > round.step
            && !(site.is_by_wrapper()
                || site.is_within(Role::ModuleCall) && call.op() == Op::Broadcast)
            && total_elements(call.signature().payload()) > LARGEST_SCALAR
    });
    let is_added = first[0].2.holders != Holders::Unknown;
    (is_added || !communicates).then(|| UnsynchronisedParameter {
        names: sorted(outside.keys().map(|&(.., name)| name)),
        traces: first.iter().map(|&(trace, ..)| trace).collect(),
        round,
    })
}

fn outside_ddp<'a>(
    job: &AlignedJob,
    trace: TraceId,
    round: &'a Round,
) -> impl Iterator<Item = (u64, &'a Fingerprint)> {
    let layouts = job.log(trace).map_or(&[][..], |log| &log.numbers.layouts);
    let of_ddp = round.parameters.iter().find_map(|own| match own.holders {
        Holders::Declared(replicas) if layouts.iter().any(|layout| layout.replicas == replicas) => {
            Some(replicas)
        }
        _ => None,
    });
    round
        .parameters
        .iter()
        .filter_map(move |own| match own.holders {
            Holders::Added(replicas) => Some((replicas, own)),
            Holders::Unknown => Some((of_ddp?, own)),
            _ => None,
        })
}

fn has_parted(copies: &Copies) -> bool {
    let differ = |all: &[(TraceId, &Round, &Fingerprint)],
                  hash: fn(&Fingerprint) -> Option<u32>| {
        all.iter().any(|(.., own)| hash(own) != hash(all[0].2))
    };
    let Some(last) = copies.values().rfind(|all| all.len() > 1) else {
        return false;
    };
    // Tables with a row for each of a rank's own samples begin equal too, as zeros.
    let began_equal = copies.get(&0).is_some_and(|all| {
        all.len() > 1 && !differ(all, |own| Some(own.weights)) && !all[0].2.is_empty_table
    });
    (began_equal || last[0].2.holders != Holders::Unknown)
        && differ(last, |own| Some(own.weights))
        && differ(last, |own| own.gradient)
}

impl Describe for UnsynchronisedParameter<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let summary = format!(
            "the optimizer steps {}, which DDP does not know, so each rank has its own",
            listed(&self.names, 3)
        );
        let (first, log) = (job.trace(self.traces[0]), job.log(self.traces[0]));
        let step = log.and_then(|log| log.mark_at(*log.step_positions().get(&self.round.step)?));
        let mut origins = self.round.origins.iter();
        let made_at = origins.find(|(name, _)| self.names.contains(&&**name));
        let lines = [
            made_at.map(|(_, at)| at.clone()),
            self.round.filled_at.clone(),
            step.and_then(|mark| Some(first.stream.sites[mark.site].user_frame()?.place())),
        ];
        let link = |line| Link::new(line, LinkKind::Call);
        Draft {
            suspects: job.ranks(&self.traces),
            step: Some(self.round.step),
            causes: lines.into_iter().flatten().map(link).collect(),
            ..Draft::warning(summary, &FIX)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn only_copies_that_differ_are_a_fault() {
        let job = |hashes: [u32; 2]| {
            Scenario::new(&hashes.map(|hash| {
                format!("weights(step=0,holders=added,hash={hash},gradient={hash}) step finished")
            }))
        };
        job([1, 2]).suspects(&PAGE, &[0, 1]);
        job([1, 1]).is_ok_without(&PAGE);
    }
}
