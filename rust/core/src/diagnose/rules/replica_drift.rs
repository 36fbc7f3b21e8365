//! Weights that should be equal on some ranks differ between them.

use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::chain::{self, Link, Updated};
use crate::evidence::replicas::{self, Check, Drift, ReplicaKind};
use crate::model::{Event, MarkKind, Round, Site, TraceId, points};
use crate::wording::phrases::listed;
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "replica-drift",
    title: "Weights that should be equal differ between ranks",
    meaning: "They are DDP's parameters, DTensors that are placed as `Replicate`, or weights that \
        began equal and whose gradients the job averages itself. The finding says what differed \
        first. It is not raised where the replicas come together again, where the job exchanges as \
        much data as half the model between two steps, or where DDP has a communication hook.",
    remedies: &[WEIGHTS, START, GRADIENTS, UNFROZEN, SETTINGS],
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
    sides: Vec<Vec<TraceId>>,
    blame: Blame<TraceId>,
    causes: Vec<Link>,
}

fn setting<'a>(round: &'a Round, name: &str) -> Option<&'a str> {
    let found = round.settings.iter().find(|(own, _)| own == name);
    found.map(|(_, value)| &**value)
}

fn differing_in<'a>(check: &Check<'a>, parameters: &[&str]) -> Option<Before<'a>> {
    let mut names = check.first().settings.iter().map(|(name, _)| &**name);
    if let Some(name) = names.find(|name| check.sides(|round| setting(round, name)).len() > 1) {
        return Some(Before::Setting(name, check.clone()));
    }
    let gradients = check.differing(|parameter| parameter.gradient);
    let is_shown = gradients.iter().any(|name| parameters.contains(name));
    is_shown.then(|| Before::Gradient(check.clone()))
}

fn before<'a>(drift: &Drift<'a>) -> Before<'a> {
    let (now, agreed) = (drift.check.first(), drift.agreed.as_ref());
    let is_next = |agreed: &Check| {
        now.optimizer.is_some() && agreed.first().number.checked_add(1) == Some(now.number)
    };
    let mut differing = now
        .parameters
        .iter()
        .filter(|own| drift.parameters.contains(&&*own.name));
    let are_unfrozen = differing.any(|own| own.was_frozen && own.gradient.is_some());
    match agreed.and_then(|agreed| differing_in(agreed, &drift.parameters)) {
        _ if now.number == 0 => Before::Start,
        Some(setting @ Before::Setting(..)) => setting,
        _ if are_unfrozen => Before::Unfrozen,
        Some(before) => before,
        None if agreed.is_some_and(is_next) => Before::Nothing,
        // Gradients that differ by now may only be a result.
        None => match differing_in(&drift.check, &[]) {
            Some(setting) => setting,
            None => Before::Unknown,
        },
    }
}

pub fn check(job: &AlignedJob) -> Option<ReplicaDrift<'_>> {
    let drift = replicas::first_drift(job)?;
    let before = before(&drift);
    let weights = |round: &Round| {
        let differing = round
            .parameters
            .iter()
            .filter(|own| drift.parameters.contains(&&*own.name));
        differing.map(|own| own.weights).collect::<Vec<_>>()
    };
    let (sides, seen_at, since, what) = match &before {
        Before::Setting(name, check) => (
            check.sides(|round| setting(round, name)),
            check,
            None,
            Updated::Settings,
        ),
        Before::Gradient(check) => (drift.check.sides(weights), check, None, Updated::Gradients),
        Before::Unfrozen => (
            drift.check.sides(weights),
            &drift.check,
            None,
            Updated::Freezing,
        ),
        _ => (
            drift.check.sides(weights),
            &drift.check,
            drift.agreed.as_ref(),
            Updated::Weights,
        ),
    };
    let blame = Some(&sides)
        .filter(|sides| sides.len() > 1)
        .map(|sides| Blame::by_majority(sides))?;
    let causes = causes(job, &blame, seen_at, since, what)?;
    Some(ReplicaDrift {
        drift,
        before,
        sides,
        blame,
        causes,
    })
}

/// The update that made the sides differ, between two checks. Failing that, it is the step's line.
fn causes(
    job: &AlignedJob,
    blame: &Blame<TraceId>,
    seen_at: &Check,
    since: Option<&Check>,
    what: Updated,
) -> Option<Vec<Link>> {
    let mut windows = seen_at.events_since(job, since);
    if what == Updated::Gradients {
        for &(trace, round) in &seen_at.rounds {
            let steps = job.log(trace)?.step_positions();
            let previous = steps.range(..round.taken_at).next_back();
            windows[trace].start = previous.map_or(0, |(_, &position)| position);
        }
    }
    let (trace, log) = (blame.odd[0], job.log(blame.odd[0])?);
    let windows = [&blame.odd, &blame.rest].map(|side| windows[side[0]].clone());
    let sides = [&blame.odd, &blame.rest].map(points);
    let mut links = chain::of_update(job, [&sides[0], &sides[1]], &windows, what);
    if what == Updated::Gradients && !links.iter().any(Link::is_decision) {
        let mut passes = windows[0].clone().filter_map(|at| match log.events[at] {
            Event::Mark(id) if matches!(log.marks[id].kind, MarkKind::Backward(_)) => Some(id),
            _ => None,
        });
        let bypass = passes
            .next_back()
            .and_then(|id| chain::of_bypass(job, trace, id));
        links.splice(..0, bypass);
    }
    if links.is_empty() {
        let step = log.mark_at(windows[0].end);
        let site = step.map(|mark| &job.trace(trace).stream.sites[mark.site]);
        links = causes::of_frame(site.and_then(Site::user_frame));
    }
    Some(links)
}

impl Describe for ReplicaDrift<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let Drift {
            check,
            agreed,
            parameters,
        } = &self.drift;
        let after = |check: &Check| {
            let step = check.first().step.checked_sub(1);
            step.map_or("before the first step".into(), |step| {
                format!("after step {step}")
            })
        };
        let summary = format!(
            "replicas of {} differ {}",
            listed(parameters, 3),
            after(check)
        );
        let agreement = |check| format!("they last agreed {}", after(check));
        let mut details: Vec<String> = agreed.iter().map(agreement).collect();
        let (why, remedy) = match &self.before {
            Before::Start => (
                "they differed before the optimizer had stepped".into(),
                &START,
            ),
            Before::Setting(name, check) => (
                format!(
                    "in step {} the optimizers had different values of {name}",
                    check.first().step
                ),
                &SETTINGS,
            ),
            Before::Gradient(check) => (
                format!("in step {} their gradients differed", check.first().step),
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
            Before::Unknown if agreed.is_none() => {
                ("they differed at the first check".into(), &WEIGHTS)
            }
            Before::Unknown => (String::new(), &WEIGHTS),
        };
        details.extend(Some(why).filter(|why| !why.is_empty()));
        if matches!(check.bond, ReplicaKind::ManuallyAveraged(..)) {
            let reason = "they began equal, and the job reduces all their gradients";
            details.push(format!("they count as replicas since {reason}"));
        }
        let side = |(traces, number): (&Vec<TraceId>, u32)| {
            let had = match &self.before {
                Before::Setting(name, check) => check
                    .rounds
                    .iter()
                    .find(|(own, _)| *own == traces[0])
                    .and_then(|(_, round)| Some(format!("had {name} = {}", setting(round, name)?))),
                _ => None,
            };
            sides::without_location(
                job.ranks(traces),
                had.unwrap_or(format!("version {number}")),
            )
        };
        Draft {
            step: Some(check.first().step.saturating_sub(1)),
            sides: self.sides.iter().zip(1..).map(side).collect(),
            details,
            causes: self.causes,
            ..Draft::error(summary, remedy).blaming(job, &self.blame)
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
