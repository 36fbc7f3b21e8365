//! Some rank works for longer than the others in many steps, and they wait for it.

use std::collections::BTreeMap;

use index_vec::IndexVec;

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::evidence::chain::{Link, LinkKind};
use crate::evidence::pace::{self, Pace, Phase, Share};
use crate::model::{Frame, Line, TraceId};
use crate::thresholds::{COST_OF_A_STRAGGLER, COST_OF_MOVING_SLOWNESS, SHARE_OF_A_SLOW_STEP};
use crate::wording::phrases::{agreeing, ranks};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "straggler",
    title: "A slow rank holds the job up",
    meaning: "Always a note. Its cost is the time that the job would save if that rank were as \
        quick as the slowest of the others. Time that a rank spends waiting is not held against \
        it. [Slow ranks](slow.md) has the method.",
    remedies: &[LOADING, WORKING, MOVING],
};

const LOADING: Remedy = Remedy {
    heading: "It is slow in loading data",
    help: "compare that rank's shard of the data, its storage and its free cores with another \
        rank's; more DataLoader workers may hide the delay",
    example: "",
};

const WORKING: Remedy = Remedy {
    heading: "It is slow in something else",
    help: "see whether that rank has more to do than the others; if not, run it on another host \
        or GPU, and see whether the slowness stays behind",
    example: "",
};

const MOVING: Remedy = Remedy {
    heading: "Another rank is slow each time",
    help: "no one rank is the cause: look for what varies from step to step on every rank, such \
        as the size of a batch or garbage collection",
    example: "",
};

pub struct Straggler {
    /// Empty if the slowness moves about.
    slow: Vec<TraceId>,
    cost: f64,
    lost_nanoseconds: f64,
    slow_steps: usize,
    steps: usize,
    phase: Option<(Phase, Option<Line>)>,
}

/// A step that some ranks held up.
struct SlowStep<'a> {
    shares: &'a IndexVec<TraceId, Share>,
    slow: Vec<TraceId>,
    slowest: TraceId,
    typical: TraceId,
    /// By how much the slowest exceeded all that were not slow, and the typical rank.
    beyond_rest: i64,
    beyond_typical: i64,
}

fn slow_step<'a>(pace: &Pace, shares: &'a IndexVec<TraceId, Share>) -> Option<SlowStep<'a>> {
    let mut order: Vec<TraceId> = shares.indices().collect();
    order.sort_by_key(|&trace| shares[trace].most_work());
    let typical = order[(order.len() - 1) / 2];
    let margin = pace
        .noise
        .max((shares[typical].length as f64 * SHARE_OF_A_SLOW_STEP) as i64);
    let beyond = |slow: TraceId, other: TraceId| {
        shares[slow]
            .least_work()
            .saturating_sub(shares[other].most_work())
    };
    let (slow, rest): (Vec<_>, Vec<_>) = order
        .into_iter()
        .partition(|&trace| beyond(trace, typical) >= margin);
    let slowest = *slow
        .iter()
        .max_by_key(|&&trace| shares[trace].least_work())?;
    // Ranks that nothing ties together do not hold each other up.
    let waited = shares[typical].waited;
    (waited >= margin).then(|| SlowStep {
        beyond_rest: beyond(slowest, rest[rest.len() - 1]).clamp(0, waited),
        beyond_typical: beyond(slowest, typical).min(waited),
        shares,
        slow,
        slowest,
        typical,
    })
}

pub fn check(job: &AlignedJob) -> Option<Straggler> {
    let pace = pace::of(job)?;
    let mut steps: Vec<_> = pace
        .steps
        .values()
        .filter_map(|shares| slow_step(&pace, shares))
        .collect();
    let mut counts: BTreeMap<TraceId, usize> = BTreeMap::new();
    for &trace in steps.iter().flat_map(|step| &step.slow) {
        *counts.entry(trace).or_default() += 1;
    }
    counts.retain(|_, count| 4 * *count >= 3 * steps.len());
    let slow: Vec<TraceId> = counts.into_keys().collect();
    let (least_cost, loss): (f64, fn(&SlowStep) -> i64) = if slow.is_empty() {
        let (cost, times_the_noise) = COST_OF_MOVING_SLOWNESS;
        steps.retain(|step| step.beyond_typical >= times_the_noise * pace.noise);
        (cost, |step| step.beyond_typical)
    } else {
        steps.retain(|step| slow.contains(&step.slowest));
        (COST_OF_A_STRAGGLER, |step| step.beyond_rest)
    };
    let is_frequent = steps.len() >= pace.least_slow_steps.max(pace.steps.len() / 8);
    let total: f64 = pace
        .steps
        .values()
        .map(|shares| shares.raw[0].length as f64)
        .sum();
    let wasted: f64 = steps.iter().map(|step| loss(step) as f64).sum();
    // One long pause among many small delays must not make the cost.
    let longest = steps.iter().map(loss).max()? as f64;
    let rest_of_the_time = total - longest.max(total / pace.steps.len() as f64);
    (is_frequent && wasted - longest >= least_cost * rest_of_the_time).then(|| Straggler {
        cost: (wasted / total).min(1.0),
        lost_nanoseconds: wasted,
        slow_steps: steps.len(),
        steps: pace.steps.len(),
        phase: phase(job, &steps),
        slow,
    })
}

/// The phase in which most of the time is lost, if there is one, and the line that ends most of it.
fn phase(job: &AlignedJob, steps: &[SlowStep]) -> Option<(Phase, Option<Line>)> {
    let mut excess: BTreeMap<Phase, BTreeMap<Option<Line>, i64>> = BTreeMap::new();
    for step in steps {
        for (trace, sign) in [(step.slowest, 1), (step.typical, -1)] {
            for &(phase, site, time) in &step.shares[trace].work {
                let line = job.trace(trace).stream.sites[site]
                    .user_frame()
                    .map(Frame::place);
                let sum = excess.entry(phase).or_default().entry(line).or_default();
                *sum = sum.saturating_add(sign * time);
            }
        }
    }
    let sum = |lines: &BTreeMap<_, i64>| lines.values().map(|&time| i128::from(time)).sum::<i128>();
    let total: i128 = excess.values().map(sum).sum();
    let (phase, lines) = excess
        .into_iter()
        .max_by_key(|(_, lines)| sum(lines))
        .filter(|(_, lines)| 2 * sum(lines) > total)?;
    Some((phase, lines.into_iter().max_by_key(|&(_, time)| time)?.0))
}

fn phase_words(phase: Phase, has_line: bool) -> &'static str {
    match phase {
        Phase::Loading => ", in loading data",
        Phase::Forward => ", in the forward pass",
        Phase::Backward => ", in the backward pass",
        Phase::Optimizer => ", in the optimizer's step or just before it",
        Phase::Between if has_line => ", in the code that leads up to this line",
        Phase::Between => "",
    }
}

impl Describe for Straggler {
    fn describe(self, job: &AlignedJob) -> Draft {
        let phase = self.phase.as_ref();
        let place = phase.map_or("", |(phase, line)| phase_words(*phase, line.is_some()));
        let cost = format!("{:.0}% of the job's time{place}", 100.0 * self.cost);
        let (summary, remedy) = if self.slow.is_empty() {
            (
                format!("slowness that moves from rank to rank costs {cost}"),
                &MOVING,
            )
        } else {
            let (who, verb) = (
                ranks(job, &self.slow),
                agreeing(&self.slow, "is slow and costs", "are slow and cost"),
            );
            let is_loading = matches!(self.phase, Some((Phase::Loading, _)));
            (
                format!("{who} {verb} {cost}"),
                if is_loading { &LOADING } else { &WORKING },
            )
        };
        let (slow, all) = (self.slow_steps, self.steps);
        let each = self.lost_nanoseconds / 1e6 / slow as f64;
        let line = self.phase.and_then(|(_, line)| line);
        Draft {
            culprits: job.ranks(&self.slow),
            details: vec![format!(
                "the others were held up in {slow} of {all} steps, by {each:.0} ms on average"
            )],
            causes: Vec::from_iter(line.map(|line| Link::new(line, LinkKind::Call))),
            ..Draft::note(summary, remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    /// Three ranks, of which `slow` picks one in each step to take 300 ms where the rest take 100.
    fn job(slow: fn(usize) -> Option<usize>) -> Scenario {
        let step = |rank, step| {
            let (own, longest) = match slow(step) {
                Some(slow) => (if slow == rank { 300 } else { 100 }, 300),
                None => (100, 100),
            };
            let wait = longest - own;
            format!(
                "forward sleep({own}) backward(w) all_reduce(bucket=0) sleep({wait}) backward_end step "
            )
        };
        Scenario::new(
            &[0, 1, 2].map(|rank| {
                (0..20).map(|number| step(rank, number)).collect::<String>() + "finished"
            }),
        )
    }

    #[test]
    fn a_rank_that_is_always_slow() {
        let found = job(|_| Some(1)).finds(&PAGE).advises(&WORKING).finding;
        assert_eq!(found.culprit_ranks, [1]);
        assert!(found.summary.contains("in the forward pass"), "{found:?}");
    }

    #[test]
    fn slowness_that_moves_accuses_no_one() {
        let found = job(|step| Some(step % 3))
            .finds(&PAGE)
            .advises(&MOVING)
            .finding;
        assert!(found.culprit_ranks.is_empty());
    }

    #[test]
    fn a_pause_gets_no_note() {
        job(|step| (step == 9).then_some(1)).is_ok_without(&PAGE);
    }
}
