//! Weights that should be equal on some ranks differ between them.

use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::chain::{self, Link, Updated};
use crate::evidence::drift::{self, Drift, Proof};
use crate::evidence::replicas::Check;
use crate::model::{Event, MarkKind, TraceId, When};
use crate::report::Severity;
use crate::thresholds::LAST_BITS;
use crate::wording::phrases::listed;
use crate::wording::{Page, Remedy, numbers, sides};

pub const PAGE: Page = Page {
    kind: "replica-drift",
    title: "Weights that should be equal differ between ranks",
    meaning: "The copies of a parameter parted by more than rounding, and did not come together \
        again. It is an error if the job relies on their being equal: DDP or a DTensor declares \
        it, or the job gave them one gradient or had kept them equal. It is a warning if they \
        began equal beside the shards of a split layer, or on two stages of a pipeline. Otherwise \
        it is a note, since a head or an expert may be each rank's own.",
    remedies: &[
        WEIGHTS, START, GRADIENTS, UNFROZEN, SETTINGS, PARTIAL, TIED, OWN,
    ],
};

const PARTIAL: Remedy = Remedy {
    heading: "It lies between the shards of a layer",
    help: "each rank sees only its own tokens or heads, so it gets only a part of the gradient: sum \
        that over the ranks that split the layer, before the step. A parameter that is itself a \
        shard needs no change",
    example: "",
};

const TIED: Remedy = Remedy {
    heading: "Two stages hold it",
    help: "if the weights are meant to be tied, sum their gradients over the stages that hold them, \
        before the step",
    example: "",
};

const OWN: Remedy = Remedy {
    heading: "It may be meant",
    help: "if each rank is meant to have its own, nothing is wrong; otherwise change it alike on \
        every rank",
    example: "",
};

const WEIGHTS: Remedy = Remedy {
    heading: "The weights were changed",
    help: "whatever changes a parameter, its gradient or the optimizer's state must do so alike \
        on every rank; `--checksum-every 1` checks every element in every step",
    example: "
         model = DDP(Net())
         optimizer = sgd(model)
         for step in range(4):
             sum(model(x)).backward()
             optimizer.step()
        -    if step == 2 and rank == 0:
        +    if step == 2:
                 model.module.text.bias.data.zero_()
    ",
};

const START: Remedy = Remedy {
    heading: "They began differently",
    help: "load or initialise the weights alike on every rank, or broadcast them from one rank \
        before the first step; DDP does so only as it wraps the model",
    example: "",
};

const GRADIENTS: Remedy = Remedy {
    heading: "The gradients differed",
    help: "every gradient must be reduced before the step, and whatever changes one after that \
        must do so alike on every rank; DDP reduces only in a pass through its wrapper",
    example: "",
};

const UNFROZEN: Remedy = Remedy {
    heading: "A parameter was unfrozen after DDP had wrapped it",
    help: "DDP reduces only the parameters that required a gradient when it wrapped them: wrap \
        the model anew after you unfreeze one",
    example: "
         net = Net()
         net.text.requires_grad_(False)
         model = DDP(net)
         net.text.requires_grad_(True)
        +model = DDP(net)
         optimizer = sgd(model)
         for step in range(3):
             sum(model(x * rank)).backward()
             optimizer.step()
    ",
};

const SETTINGS: Remedy = Remedy {
    heading: "The optimizer's settings differed",
    help: "give the optimizer the same settings on every rank: step its scheduler on all of them, \
        and all-reduce any metric before a setting depends on it",
    example: "",
};

/// What differed before the weights did.
enum Before<'a> {
    Start,
    /// The name of one, and a check that shows it.
    Setting(&'a str, Check<'a>),
    Gradient(Check<'a>),
    /// One that differs gets gradients, though it was frozen when DDP wrapped it.
    Unfrozen,
    /// The step before began with equal weights, and had equal gradients and settings.
    Nothing,
    Unknown,
}

pub struct ReplicaDrift<'a> {
    drift: Drift<'a>,
    before: Before<'a>,
    severity: Severity,
    sides: Vec<Vec<TraceId>>,
    blame: Blame<TraceId>,
    causes: Vec<Link>,
}

fn differing_setting<'a>(check: &Check<'a>) -> Option<Before<'a>> {
    let mut names = check.round().settings.iter().map(|(name, _)| &**name);
    let differs = |name: &&str| {
        let mut values = check.0.iter().filter_map(|own| own.round.setting(name));
        values.any(|value| Some(value) != check.round().setting(name))
    };
    Some(Before::Setting(names.find(differs)?, check.clone()))
}

fn before<'a>(drift: &Drift<'a>) -> Before<'a> {
    let (now, tensor) = (drift.check.round(), drift.check.tensor());
    let Some(agreed) = &drift.agreed else {
        return if now.number == 0 {
            Before::Start
        } else {
            Before::Unknown
        };
    };
    let is_next =
        now.optimizer.is_some() && agreed.round().number.checked_add(1) == Some(now.number);
    match (differing_setting(agreed), agreed.gradient_spread()) {
        (Some(setting), _) => setting,
        _ if tensor.was_frozen && tensor.gradient.is_some() => Before::Unfrozen,
        (_, Some(spread)) if spread > LAST_BITS => Before::Gradient(agreed.clone()),
        (_, Some(_)) if is_next => Before::Nothing,
        // Gradients that differ by now may only be a result.
        _ => differing_setting(&drift.check).unwrap_or(Before::Unknown),
    }
}

pub fn check(job: &AlignedJob) -> Option<ReplicaDrift<'_>> {
    let drift = drift::all(job)
        .into_iter()
        .next()
        .filter(|drift| drift.proof != Proof::BesideReplicas)?;
    let before = before(&drift);
    let (seen_at, since, what) = match &before {
        Before::Setting(_, check) => (check, None, Updated::Settings),
        Before::Gradient(check) => (check, None, Updated::Gradients),
        Before::Unfrozen => (&drift.check, None, Updated::Freezing),
        _ => (&drift.check, drift.agreed.as_ref(), Updated::Weights),
    };
    let sides = match &before {
        Before::Setting(name, check) => check.sides(|own| own.round.setting(name)),
        _ => drift.check.versions(),
    };
    let mut blame = Blame::by_majority(Some(&sides).filter(|sides| sides.len() > 1)?);
    // Stages take different paths by design, so no decision between them is a cause.
    let mut causes = match drift.proof {
        Proof::Tied => causes::of_step(job, blame.odd[0], seen_at.round().taken_at),
        _ => causes(job, &blame, seen_at, since, what),
    };
    let severity = match drift.proof {
        Proof::BesideShards | Proof::Tied => Severity::Warning,
        Proof::BesideReplicas | Proof::None => Severity::Note,
        _ if seen_at.round().when >= When::End => severity_at_end(job, &drift, &blame, &mut causes),
        _ => Severity::Error,
    };
    blame.is_tie |= severity == Severity::Note || drift.proof > Proof::KeptEqual;
    if drift.proof > Proof::KeptEqual && !causes.iter().any(Link::is_decision) {
        causes.splice(..0, causes::of_lines([&drift.check.tensor().made_at]));
    }
    Some(ReplicaDrift {
        drift,
        before,
        severity,
        sides,
        blame,
        causes,
    })
}

/// Only the last check shows it. After training, one rank may well load other weights to test or
/// to export them.
fn severity_at_end(
    job: &AlignedJob,
    drift: &Drift,
    blame: &Blame<TraceId>,
    causes: &mut Vec<Link>,
) -> Severity {
    let decided_in = |is_training: bool| {
        let events = |trace| {
            let all = drift.check.events_since(job, trace, drift.agreed.as_ref());
            let steps = job
                .log(trace)
                .map(crate::model::EventLog::step_positions)
                .unwrap_or_default();
            let last_step = steps
                .values()
                .next_back()
                .map_or(all.start, |&last| last.max(all.start));
            if is_training {
                all.start..last_step
            } else {
                last_step..all.end
            }
        };
        Some(causes::of_update(job, blame, events, Updated::Weights))
            .filter(|links| links.iter().any(Link::is_decision))
    };
    let is_edited = drift
        .check
        .0
        .iter()
        .any(|own| own.round.when == When::EditedEnd);
    match (decided_in(true), decided_in(false)) {
        (Some(during), after)
            if after
                .as_ref()
                .is_none_or(|after| after[0].at == during[0].at) =>
        {
            *causes = during;
            Severity::Error
        }
        (None, None) if !is_edited => Severity::Warning,
        _ => Severity::Note,
    }
}

/// The update that made the sides differ, between two checks. Failing that, it is the step's line.
fn causes(
    job: &AlignedJob,
    blame: &Blame<TraceId>,
    seen_at: &Check,
    since: Option<&Check>,
    what: Updated,
) -> Vec<Link> {
    let events = |trace| {
        let mut events = seen_at.events_since(job, trace, since);
        if let (Updated::Gradients, Some(log)) = (what, job.log(trace)) {
            let steps = log.step_positions().into_values();
            events.start = steps
                .take_while(|&step| step < events.end)
                .last()
                .unwrap_or(0);
        }
        events
    };
    let (trace, mut links) = (blame.odd[0], causes::of_update(job, blame, events, what));
    if let (Updated::Gradients, Some(log), false) =
        (what, job.log(trace), links.iter().any(Link::is_decision))
    {
        let pass = events(trace).rev().find_map(|at| match log.events[at] {
            Event::Mark(id) if matches!(log.marks[id].kind, MarkKind::Backward(_)) => Some(id),
            _ => None,
        });
        links.splice(..0, pass.and_then(|id| chain::of_bypass(job, trace, id)));
    }
    if links.is_empty() {
        links = causes::of_step(job, trace, seen_at.round().taken_at);
    }
    links
}

impl ReplicaDrift<'_> {
    fn why(&self) -> (String, &'static Remedy) {
        match &self.before {
            Before::Start => (
                "they differed before the optimizer had stepped".into(),
                &START,
            ),
            Before::Setting(name, check) => (
                format!(
                    "in step {} the optimizers had different values of {name}",
                    check.round().step
                ),
                &SETTINGS,
            ),
            Before::Gradient(check) => (
                format!("in step {} their gradients differed", check.round().step),
                &GRADIENTS,
            ),
            Before::Unfrozen => (
                "a parameter that was frozen when DDP wrapped the model gets gradients".into(),
                &UNFROZEN,
            ),
            Before::Nothing => (
                "in that step their gradients and the optimizers' settings were equal".into(),
                &WEIGHTS,
            ),
            Before::Unknown if self.drift.agreed.is_none() => {
                ("they differed at the first check".into(), &WEIGHTS)
            }
            Before::Unknown => (String::new(), &WEIGHTS),
        }
    }
}

impl Describe for ReplicaDrift<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let Drift {
            check,
            agreed,
            names,
            proof,
            last,
        } = &self.drift;
        let noun = if *proof <= Proof::KeptEqual {
            "replicas"
        } else {
            "the ranks' copies"
        };
        let summary = format!(
            "{noun} of {} differ {}",
            listed(names, 3),
            numbers::moment(check.round())
        );
        let agreement =
            |check: &Check| format!("they last agreed {}", numbers::moment(check.round()));
        let (why, remedy) = self.why();
        let (reason, remedy) = match proof {
            Proof::Declared if self.severity == Severity::Note => {
                ("the weights were changed after the last step", &OWN)
            }
            Proof::Declared => ("", remedy),
            Proof::SameGradient => (
                "they count as replicas since the job gave them one gradient",
                remedy,
            ),
            Proof::KeptEqual => (
                "they count as replicas since the job had kept them equal",
                remedy,
            ),
            Proof::BesideShards => (
                "they began equal, on ranks that each hold a part of other layers",
                &PARTIAL,
            ),
            Proof::Tied => (
                "they began equal, on stages that have no other weights in common",
                &TIED,
            ),
            Proof::BesideReplicas | Proof::None => ("they began equal", &OWN),
        };
        let distance = last.tensor().hashes.is_none().then(|| {
            format!(
                "at the last check they were about {} apart",
                numbers::percent(last.spread())
            )
        });
        let mut details: Vec<String> = agreed
            .iter()
            .map(agreement)
            .chain([why, reason.into()])
            .chain(distance)
            .collect();
        details.retain(|detail| !detail.is_empty());
        let side = |(traces, number): (&Vec<TraceId>, u32)| {
            let had = match &self.before {
                Before::Setting(name, check) => {
                    let own = check.0.iter().find(|own| own.trace == traces[0]);
                    own.and_then(|own| Some(format!("had {name} = {}", own.round.setting(name)?)))
                }
                _ => None,
            };
            sides::without_location(
                job.ranks(traces),
                had.unwrap_or(format!("version {number}")),
            )
        };
        Draft {
            step: Some(check.round().step.saturating_sub(1)),
            sides: self.sides.iter().zip(1..).map(side).collect(),
            details,
            causes: self.causes,
            ..Draft::new(self.severity, summary, remedy).blaming(job, &self.blame)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Severity, Status};
    use crate::testing::Scenario;

    #[test]
    fn the_rank_with_another_checksum() {
        let found = Scenario::new(
            &[7, 8, 7].map(|sum| format!("checksum(step=1,5) checksum(step=2,{sum}) finished")),
        )
        .blames(&PAGE, &[1]);
        assert_eq!(found.finding.details, ["they last agreed after step 1"]);
    }

    /// Each rank's weights, gradient and rate in two steps.
    fn rounds(ranks: [[(u32, u32, u32); 2]; 3]) -> Scenario {
        let round = |step: usize, (weights, gradient, rate): (u32, u32, u32)| {
            format!("weights(step={step},hash={weights},gradient={gradient},lr={rate}) step")
        };
        Scenario::new(&ranks.map(|[a, b]| format!("{} {} finished", round(0, a), round(1, b))))
    }

    #[test]
    fn the_help_follows_what_differed_first() {
        let usual = [(1, 1, 1), (2, 1, 1)];
        for (odd, remedy) in [
            ([(9, 1, 1), (9, 1, 1)], &START),
            ([(1, 9, 1), (9, 1, 1)], &GRADIENTS),
            ([(1, 1, 9), (9, 1, 9)], &SETTINGS),
            ([(1, 1, 1), (9, 9, 9)], &WEIGHTS),
        ] {
            rounds([usual, usual, odd])
                .blames(&PAGE, &[2])
                .advises(remedy);
        }
    }

    #[test]
    fn replicas_that_come_together_again_were_meant_to_part() {
        let usual = [(1, 1, 1), (2, 1, 1)];
        rounds([usual, usual, [(9, 1, 1), (2, 1, 1)]]).is_ok_without(&PAGE);
    }

    #[test]
    fn after_an_error_it_is_only_a_note() {
        Scenario::new(&[
            "checksum(step=1,5) barrier blocked",
            "checksum(step=1,6) all_reduce blocked",
        ])
        .finds(&PAGE)
        .rated(Severity::Note, Status::Faulty);
    }
}
