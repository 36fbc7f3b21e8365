//! Every member issued the same call and it never finished, or ranks lost contact and nothing shows
//! why.

use crate::align::Wait;
use crate::diagnose::symptoms::places::{self, ComparedPlaces};
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::rank_state::RankState;
use crate::evidence::{AlignedJob, Outcome};
use crate::model::{CallRef, DEFAULT_GROUP, Ending, Op, State, TraceId, Unranked, waits_for_ranks};
use crate::wording::phrases::{in_step, ranks};
use crate::wording::{Page, Remedy, calls, sides};

pub const PAGE: Page = Page {
    kind: "collective-unfinished",
    title: "Every member issued the same call, and it never finished",
    meaning: "The program agrees with itself, so no rank is blamed.",
    remedies: &[
        FIX,
        IN_INIT,
        NOT_ALL_JOINED,
        NO_CAUSE,
        STILL_CONNECTING,
        MAY_LACK_MEMBERS,
        FIRST_CALL,
        ONLY_SEEMS_ALIKE,
        IN_TRANSFERS,
        IN_A_GRAPH,
    ],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "a kernel that never ends, a device or the network can each cause this: rerun with \
        NCCL_DEBUG=INFO, check `dmesg` on these hosts, and try the same hosts with nccl-tests",
    example: "",
};

const IN_INIT: Remedy = Remedy {
    heading: "In init_process_group",
    help: "the ranks cannot reach each other: check that all have the same MASTER_ADDR and \
        MASTER_PORT, and set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME to an interface that they \
        share",
    example: "",
};

const NO_CAUSE: Remedy = Remedy {
    heading: "Ranks lost contact, and nothing shows why",
    help: "nothing here shows a cause: read these ranks' whole error, and the output of their \
        peers just before it; NCCL_DEBUG=INFO makes NCCL say more",
    example: "",
};

const STILL_CONNECTING: Remedy = Remedy {
    heading: "Others finished while it was connecting",
    help: "making a group does not wait until every member has connected: call `dist.barrier()` \
        before any rank exits",
    example: "",
};

const NOT_ALL_JOINED: Remedy = Remedy {
    heading: "A log of a start that failed",
    help: "see in the other nodes' logs that every rank started and is still alive; if so, check \
        that all have the same MASTER_ADDR and MASTER_PORT, and can reach it",
    example: "",
};

const MAY_LACK_MEMBERS: Remedy = Remedy {
    heading: "The log does not list the members",
    help: "a member that never came prints no timeout, so look for one that is not listed here: \
        add the logs of all nodes, or give the job's size with `--expect-ranks`",
    example: "",
};

const FIRST_CALL: Remedy = Remedy {
    heading: "All timed out in the group's first call",
    help: "this was the group's first call, so these GPUs may not reach each other: run nccl-tests on \
        them, and see whether NCCL_P2P_DISABLE=1 on one host, or NCCL_IB_DISABLE=1 across \
        hosts, gets past it",
    example: "",
};

const ONLY_SEEMS_ALIKE: Remedy = Remedy {
    heading: "From a log or from stacks",
    help: "calls that look alike here can still differ in their dtype, root, group or turn: rerun \
        under `tracediff run`, which compares all of these",
    example: "",
};

const IN_TRANSFERS: Remedy = Remedy {
    heading: "All are in sends and receives",
    help: "each send needs its receive to be posted, with the same size: rerun under `tracediff \
        run`, which pairs them and shows the one that has no other end",
    example: "",
};

const IN_A_GRAPH: Remedy = Remedy {
    heading: "In a CUDA graph",
    help: "nothing shows how far a graph has got: rerun without CUDA graphs, so that each \
        collective is seen to finish, and check `dmesg` on these hosts for Xid messages",
    example: "",
};

pub struct CollectiveUnfinished<'a> {
    traces: &'a [TraceId],
    case: Case<'a>,
}

enum Case<'a> {
    AllInOneCall(&'a Wait),
    StillConnecting { finished: Vec<TraceId> },
    LostContact,
    AtOnePlace(&'a ComparedPlaces),
    Unranked(&'a Unranked),
}

pub fn check<'a>(
    job: &AlignedJob,
    Symptom { kind, traces, .. }: &'a Symptom,
) -> Option<CollectiveUnfinished<'a>> {
    let case = match kind {
        Kind::AllInOneCall(wait) => Case::AllInOneCall(wait),
        Kind::LostContact => {
            let finished: Vec<TraceId> = job.traces_with(Outcome::Finished).collect();
            let were_connecting = !finished.is_empty()
                && traces
                    .iter()
                    .all(|&trace| was_cut_off_connecting(job, trace));
            if were_connecting {
                Case::StillConnecting { finished }
            } else {
                Case::LostContact
            }
        }
        Kind::ComparedPlaces(places) if places.case == places::Case::Together => {
            Case::AtOnePlace(places)
        }
        Kind::Unranked(process) => Case::Unranked(process),
        _ => return None,
    };
    Some(CollectiveUnfinished { traces, case })
}

/// Making a group is no barrier: it can return on one rank while another still needs that rank's
/// socket or store.
fn was_cut_off_connecting(job: &AlignedJob, trace: TraceId) -> bool {
    job.trace(trace)
        .last_call()
        .is_some_and(|call| call.op().is_creation() && call.state != State::Done)
        && !job.timed_out(trace)
}

impl Describe for CollectiveUnfinished<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let lost = ranks(job, self.traces);
        let (summary, remedy) = match self.case {
            Case::AllInOneCall(wait) => {
                return Draft {
                    suspects: job.ranks(self.traces),
                    ..never_finished(job, wait)
                };
            }
            Case::AtOnePlace(places) => return at_one_place(job, places),
            Case::Unranked(process) => {
                let what = if process.ending.is_timeout() {
                    "timed out waiting for its peers"
                } else {
                    "lost contact with its peers"
                };
                return process.draft(
                    job,
                    what,
                    for_an_error(&process.ending, waits_for_ranks(&process.stack)),
                );
            }
            Case::StillConnecting { finished } => (
                format!(
                    "{lost} had not yet connected to a new group when {} finished",
                    ranks(job, finished)
                ),
                &STILL_CONNECTING,
            ),
            Case::LostContact => (
                format!("{lost} lost contact with peers, and the records do not show why"),
                &NO_CAUSE,
            ),
        };
        Draft {
            sides: sides::by_ending(job, self.traces),
            causes: causes::on_stack(job, self.traces),
            ..Draft::error(summary, remedy)
        }
    }
}

fn never_finished(job: &AlignedJob, wait: &Wait) -> Draft {
    let (call, group) = (job.call(wait.first()), job.group_of(wait.first()));
    let (op, step) = (call.op(), in_step(job.step(wait.first())));
    if call.is_in_unfinished_graph() && job.log(wait.first()).is_some() {
        let summary = format!(
            "{} replayed a CUDA graph{step}, and it never finished",
            ranks(job, &wait.waiters)
        );
        let text = format!("replayed a graph whose last collective is {}", op.name());
        return Draft {
            sides: vec![sides::with_wait(job, &wait.waiters, text)],
            causes: causes::on_stack(job, &wait.waiters),
            step: job.step(wait.first()),
            ..Draft::error(summary, &IN_A_GRAPH)
        };
    }
    let is_logged = job.shows().only_failures;
    let firsts = group.members.iter().filter_map(|member| {
        Some(CallRef::new(
            member.trace,
            job.trace(member.trace).calls().next()?.id,
        ))
    });
    let firsts: Vec<CallRef> = firsts
        .filter(|&own| is_logged && job.group_of(own).id == group.id)
        .collect();
    let differs = |own: &CallRef| {
        let own = job.call(*own);
        own.seq != call.seq
            || (own.op() != Op::Other
                && op != Op::Other
                && own.signature().payload() != call.signature().payload())
    };
    if firsts.iter().any(differs) {
        let summary = format!(
            "{} failed in different calls, and the log does not show why",
            ranks(job, &firsts)
        );
        return Draft {
            sides: sides::grouped(job, &firsts, |own| calls::with_group(job, own)),
            ..Draft::error(summary, &ONLY_SEEMS_ALIKE).at(job, wait.first())
        };
    }
    let verb = if wait.waiters.iter().any(|own| job.timed_out(own)) {
        "timed out"
    } else {
        "failed"
    };
    let is_everyone = job.knows_world_size() && job.world_size == Some(wait.waiters.len() as u32);
    let has_all_members = !is_logged
        || is_everyone
        || (!group.inferred && (job.knows_world_size() || group.name != DEFAULT_GROUP));
    let summary = if has_all_members {
        format!(
            "every member issued the same {}{step}, and it never finished",
            op.name()
        )
    } else {
        format!(
            "{} {verb} in {}, and the log does not show whether the group has other members",
            ranks(job, &wait.waiters),
            op.name()
        )
    };
    let remedy = match op {
        Op::Init => &IN_INIT,
        _ if !has_all_members => &MAY_LACK_MEMBERS,
        _ if is_logged && call.seq == 1 => &FIRST_CALL,
        _ if is_logged => &ONLY_SEEMS_ALIKE,
        _ => &FIX,
    };
    Draft {
        sides: vec![sides::in_call(job, &wait.waiters)],
        causes: causes::on_stack(job, &wait.waiters),
        ..Draft::error(summary, remedy).at(job, wait.first())
    }
}

fn at_one_place(job: &AlignedJob, places: &ComparedPlaces) -> Draft {
    let first = places.waiting[0][0];
    let remedy = match (&job.trace(first).ending, job.rank_state(first)) {
        (Some(ending), RankState::Waits(op)) if !ending.is_timeout() || op == Op::Init => {
            for_an_error(ending, Some(op))
        }
        (_, RankState::Waits(Op::Init)) => &IN_INIT,
        _ if !job.knows_world_size() => &MAY_LACK_MEMBERS,
        (_, RankState::Waits(Op::Send | Op::Recv | Op::Batch)) => &IN_TRANSFERS,
        _ => &ONLY_SEEMS_ALIKE,
    };
    let summary = format!(
        "{} in {}, and nothing shows for whom",
        places.waiters(job),
        places.call(job)
    );
    places.draft(job, summary, remedy)
}

fn for_an_error(ending: &Ending, call: Option<Op>) -> &'static Remedy {
    let is_rendezvous =
        matches!(ending, Ending::Raised { name, .. } if name.starts_with("Rendezvous"));
    if is_rendezvous || call == Some(Op::Init) {
        &NOT_ALL_JOINED
    } else {
        &NO_CAUSE
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn a_call_that_all_issued_blames_no_one() {
        Scenario::new(&["all_reduce blocked"; 2])
            .suspects(&PAGE, &[0, 1])
            .advises(&FIX);
        Scenario::new(&["init_process_group(pending) blocked"; 2])
            .suspects(&PAGE, &[0, 1])
            .advises(&IN_INIT);
    }
}
