//! The result of an asynchronous collective was used with no wait before it.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::chain::{Link, LinkKind};
use crate::evidence::unawaited::{EarlyUse, first_early_use};
use crate::model::{InTrace, TraceId};
use crate::thresholds::RANKS_SEARCHED_FOR_A_SOURCE_FAULT;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "unawaited-result",
    title: "The result of an asynchronous collective was used with no wait",
    meaning: "The tensor then holds whatever has arrived by that time. It is found from your \
        source and the lines that ran. This is a warning, and an error once replicas are seen to \
        differ.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "call `wait()` on what the collective returns before the tensor is used, or leave out \
        `async_op=True`",
    example: "
         work = dist.all_reduce(x, async_op=True)
        +work.wait()
         mean = x / world
         dist.barrier()
    ",
};

pub struct UnawaitedResult {
    found: EarlyUse,
    traces: Vec<TraceId>,
}

pub fn check(job: &AlignedJob) -> Option<UnawaitedResult> {
    job.world_size.filter(|&size| size > 1)?;
    let tried = job.trace_ids().take(RANKS_SEARCHED_FOR_A_SOURCE_FAULT);
    let all: Vec<EarlyUse> = tried
        .filter_map(|trace| first_early_use(job, trace))
        .collect();
    let traces = all.iter().map(|found| found.call.trace()).collect();
    Some(UnawaitedResult {
        found: all.into_iter().next()?,
        traces,
    })
}

impl Describe for UnawaitedResult {
    fn describe(self, job: &AlignedJob) -> Draft {
        let EarlyUse {
            call,
            tensor,
            used_at,
        } = self.found;
        let op = job.call(call).op().name();
        let summary = format!(
            "line {} uses `{tensor}` with no wait for the asynchronous {op} that fills it",
            used_at.line
        );
        let mut causes = causes::of_innermost(job, &[call]);
        causes.push(Link::new(used_at, LinkKind::Call));
        let draft = Draft {
            suspects: job.ranks(self.traces),
            step: job.step(call),
            causes,
            ..Draft::warning(summary, &FIX)
        };
        draft.error_if_replicas_parted(job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    fn job(source: &'static str) -> Scenario {
        Scenario::new(&["0>1 all_reduce(async) 1>2 2>3 finished"; 2]).source(source)
    }

    #[test]
    fn arithmetic_before_the_wait() {
        job("work = all_reduce(x, async_op=True)\ny = x / 2\nwork.wait()")
            .finds(&PAGE)
            .at_line(1);
        job("all_reduce(p.grad, async_op=True)\npass\noptimizer.step()").finds(&PAGE);
    }

    #[test]
    fn names_and_flags_hide_nothing() {
        job("work = all_reduce(x, async_op=overlap)\nshow_result(x / 2)").finds(&PAGE);
    }

    #[test]
    fn a_recorded_wait_clears_it() {
        let source = "handles[0] = all_reduce(x, async_op=True)\nlibrary.drain()\ny = x / 2";
        Scenario::new(&["0>1 all_reduce(async) 1>2 wait 2>3 finished"; 2])
            .source(source)
            .is_ok_without(&PAGE);
    }

    #[test]
    fn anything_that_may_wait_clears_it() {
        for source in [
            "work = all_reduce(x, async_op=True)\nwork.wait()\ny = x / 2",
            "work = all_reduce(x, async_op=True)\nfinish(work)\ny = x / 2",
            "work = all_reduce(x, async_op=True)\nkept.append(x)\nn = x.numel()",
            "work = all_reduce(x, async_op=True)\nx = other\ny = x / 2",
        ] {
            job(source).is_ok_without(&PAGE);
        }
    }
}
