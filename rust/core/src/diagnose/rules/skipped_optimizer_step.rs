//! DDP reduced gradients for all ranks, but only some of them stepped the optimizer.

use std::collections::BTreeMap;
use std::mem::take;

use index_vec::IndexVec;

use crate::diagnose::shared::subject;
use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::chain::{self, Link};
use crate::evidence::{AlignedJob, Outcome, SharedHistory, largest_first};
use crate::model::{
    CallId, CallRef, Event, GroupId, InTrace, MarkId, MarkKind, Op, Point, Purpose, TraceId,
    total_elements,
};
use crate::thresholds::MODEL_PARTS_FOR_RESYNC;
use crate::wording::phrases::{in_step, others};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "skipped-optimizer-step",
    title: "Only some ranks stepped the optimizer on gradients that DDP had reduced",
    meaning: "Every collective matches, but the replicas differ from then on. This is a warning, \
        and an error once their weights are seen to differ. \
        It is not raised where the job later exchanges as much data as half the model, or has a \
        communication hook.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "step on all ranks or on none: decide by the reduced gradients, or all-reduce the \
        decision first, with `dist.all_reduce(skip, op=dist.ReduceOp.MAX)`",
    example: "
         model = DDP(Net())
         optimizer = sgd(model)
         for step in range(6):
             sum(model(x)).backward()
             skip = torch.tensor(int((rank, step) == (1, 3)))
        +    dist.all_reduce(skip, op=dist.ReduceOp.MAX)
             if not skip:
                 optimizer.step()
    ",
};

pub struct SkippedOptimizerStep {
    blame: Blame,
    odd_ranks_skipped: bool,
    step: Option<u32>,
    causes: Vec<Link>,
}

/// A reduction of gradients, by its group and its `seq`.
type Reduction = (GroupId, u32);

/// What a rank did between one reduction and the next.
#[derive(Clone, Copy, Default)]
struct Sequel {
    step: Option<Step>,
    /// The elements that it exchanged by itself, as a job does that brings its replicas back
    /// together.
    exchanged: u64,
}

#[derive(Clone, Copy)]
struct Step {
    mark: MarkId,
    after_call: Option<CallId>,
    replicated_elements: u64,
}

type Sequels = IndexVec<TraceId, BTreeMap<Reduction, Sequel>>;

pub fn check(job: &AlignedJob) -> Option<SkippedOptimizerStep> {
    let sequels: Sequels = job
        .trace_ids()
        .map(|trace| sequels_of(job, trace))
        .collect();
    let (reduction @ (group, seq), witness, step) = first_skip(&sequels)?;
    let group = &job.alignment.groups[group];
    // The ranks are compared at the group's next collective, which lies just beyond the branch.
    let next = group
        .member(witness)?
        .collectives(job)
        .find(|call| Some(call.id) > step.after_call)
        .map(|call| call.seq);
    let (mut stepped, mut skipped) = (Vec::new(), Vec::new());
    for member in &group.members {
        let Some(sequel) = sequels[member.trace].get(&reduction) else {
            continue;
        };
        let point = next
            .and_then(|seq| member.find(job, seq))
            .map_or(Point::End(member.trace), Point::Call);
        if sequel.step.is_some() {
            &mut stepped
        } else {
            &mut skipped
        }
        .push(point);
    }
    let sides = largest_first([stepped.clone(), skipped.clone()]);
    let mark = sequels[stepped.first()?.trace()][&reduction].step?.mark;
    let history = SharedHistory::new(job, sides.concat());
    let chain = chain::of_mark(&history, [&stepped, &skipped], mark);
    let mut blame = Blame::decide(&history, &sides, job.missing_ranks().len());
    if let Some(baselines) = chain.baselines.filter(|_| blame.is_tie) {
        blame = Blame::by_baselines(&[stepped, skipped.clone()], &baselines).unwrap_or(blame);
    }
    Some(SkippedOptimizerStep {
        odd_ranks_skipped: blame.odd == skipped,
        step: job.step(group.member(witness)?.find(job, seq)?),
        causes: causes::with_places(job, chain.links, &blame),
        blame,
    })
}

/// The first reduction that some ranks applied and others did not, with one that did.
fn first_skip(sequels: &Sequels) -> Option<(Reduction, TraceId, Step)> {
    let mut steps: BTreeMap<Reduction, (TraceId, Step)> = BTreeMap::new();
    for (trace, own) in sequels.iter_enumerated() {
        steps.extend(
            own.iter()
                .filter_map(|(&reduction, sequel)| Some((reduction, (trace, sequel.step?)))),
        );
    }
    steps.into_iter().find_map(|(reduction, (witness, step))| {
        let skipper = sequels.iter().find(|own| {
            own.get(&reduction)
                .is_some_and(|sequel| sequel.step.is_none())
        })?;
        let mut exchanged = skipper
            .range(reduction..)
            .map(|(_, sequel)| sequel.exchanged);
        let was_mended = exchanged.any(|elements| {
            elements.saturating_mul(MODEL_PARTS_FOR_RESYNC) >= step.replicated_elements
        });
        (!was_mended).then_some((reduction, witness, step))
    })
}

/// Empty for a rank that never steps, or whose hook may step for it.
fn sequels_of(job: &AlignedJob, trace: TraceId) -> BTreeMap<Reduction, Sequel> {
    let mut sequels = BTreeMap::new();
    let Some(log) = job.log(trace).filter(|log| !log.setup.comm_hook) else {
        return sequels;
    };
    if !log.marks.iter().any(|mark| {
        matches!(
            mark.kind,
            MarkKind::Step {
                replicated_elements: 1..
            }
        )
    }) {
        return sequels;
    }
    let (mut reduction, mut sequel, mut last_call) = (None, Sequel::default(), None);
    for event in &log.events {
        match *event {
            Event::Call(id) => {
                last_call = Some(id);
                let call = job.trace(trace).call(id);
                if matches!(call.site().purpose, Some(Purpose::DdpBucket { .. })) {
                    let ended =
                        reduction.replace((job.group_of(CallRef::new(trace, id)).id, call.seq));
                    sequels.extend(ended.zip(Some(take(&mut sequel))));
                } else if matches!(
                    call.op(),
                    Op::Broadcast | Op::AllReduce | Op::AllGather | Op::Recv
                ) {
                    sequel.exchanged = sequel
                        .exchanged
                        .saturating_add(total_elements(call.signature().payload()));
                }
            }
            Event::Mark(id) => {
                if let MarkKind::Step {
                    replicated_elements: replicated_elements @ 1..,
                } = log.marks[id].kind
                {
                    sequel.step.get_or_insert(Step {
                        mark: id,
                        after_call: last_call,
                        replicated_elements,
                    });
                }
            }
            _ => {}
        }
    }
    // A rank that did not finish may just not have come to its step.
    if job.outcome(trace) == Outcome::Finished {
        sequels.extend(reduction.zip(Some(sequel)));
    }
    sequels
}

impl Describe for SkippedOptimizerStep {
    fn describe(self, job: &AlignedJob) -> Draft {
        let others = others(job, &self.blame.rest);
        let what = match (self.blame.is_tie, self.odd_ranks_skipped) {
            (true, _) => "disagreed on whether to step the optimizer".into(),
            (false, true) => format!("skipped an optimizer step that {others} took"),
            (false, false) => format!("took an optimizer step that {others} did not"),
        };
        let summary = format!("{} {what}{}", subject(job, &self.blame), in_step(self.step));
        Draft {
            step: self.step,
            details: vec![
                "DDP shares gradients and not weights, so the replicas differ from then on".into(),
            ],
            causes: self.causes,
            ..Draft::warning(summary, &FIX).blaming(job, &self.blame)
        }
        .error_if_replicas_parted(job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    fn ranks_that_then(call: &str) -> Scenario {
        let script = |last| {
            format!("all_reduce(bucket=0) 2>3 step all_reduce(bucket=0) {last} {call} finished")
        };
        Scenario::new(&["2>3 step 3>4", "2>4", "2>3 step 3>4"].map(script))
    }

    #[test]
    fn one_rank_leaves_out_a_step() {
        ranks_that_then("barrier").blames(&PAGE, &[1]).at_line(2);
    }

    #[test]
    fn a_job_that_then_shares_its_weights_is_mended() {
        ranks_that_then("broadcast(size=100)").is_ok_without(&PAGE);
    }
}
