//! Picks the first difference that changes the training. Padding, a sum that is yet to be reduced or a
//! scaled loss makes an early stage differ, and leaves the gradients as they are.

use super::measure::{Measured, Setting, StepPair, quantile};
use super::report::NumbersReport;
use super::run::{Keys, Run};
use super::{tolerance, words};
use crate::model::Stage;

pub struct Found<'a> {
    pub stage: Stage,
    /// Those that differ, the first one first. There are none if only settings do.
    pub rows: Vec<&'a Measured>,
    pub settings: &'a [Setting],
    pub ratio: Option<f64>,
}

fn differing(rows: &[Measured]) -> Vec<&Measured> {
    rows.iter().filter(|row| row.differs()).collect()
}

/// The one factor that explains nearly all of some differences.
fn common_ratio(rows: &[&Measured]) -> Option<f64> {
    let ratio = quantile(rows.iter().map(|row| row.ratio.0), 0.5);
    let is_explained = |row: &&&Measured| {
        row.ratio.1 <= row.tolerance
            && (row.ratio.0 / ratio - 1.0).abs() * row.error <= row.tolerance
    };
    let is_other = rows
        .first()
        .is_some_and(|first| (ratio - 1.0).abs() > first.tolerance / 2.0);
    (ratio != 0.0 && is_other && 10 * rows.iter().filter(is_explained).count() >= 9 * rows.len())
        .then_some(ratio)
}

/// Whether both runs' gradients were taken at the same point of their work. One run may still have
/// had to reduce them, or to divide them by the number of micro-batches.
fn gradients_are_comparable(pair: &StepPair, keys: &Keys) -> bool {
    let has_versions = |stage, side: usize| {
        pair.of_stage(keys, stage)
            .iter()
            .any(|row| row.has_versions[side])
    };
    let is_unreduced =
        |side| has_versions(Stage::Gradients, side) && !has_versions(Stage::Clipping, side);
    let [before, after] = pair.gradient_edits;
    !pair.of_stage(keys, Stage::Gradients).is_empty()
        && before == after
        && !is_unreduced(0)
        && !is_unreduced(1)
}

fn of_backward<'a>(pair: &'a StepPair, keys: &'a Keys) -> Option<Found<'a>> {
    let [gradients, given] =
        [Stage::Gradients, Stage::Clipping].map(|stage| differing(pair.of_stage(keys, stage)));
    let is_comparable = gradients_are_comparable(pair, keys);
    // Clipping hides a wrong factor. With no change in between, there is nothing that could.
    let may_be_hidden =
        pair.gradient_edits != [Some(0); 2] || pair.of_stage(keys, Stage::Clipping).is_empty();
    let after_backward = pair.of_stage(keys, Stage::Gradients);
    let is_alike =
        |row: &Measured| row.is_judged() && !row.differs() && row.has_versions == [false; 2];
    let began_alike = !after_backward.is_empty() && after_backward.iter().all(is_alike);
    let (stage, rows) = match common_ratio(&given) {
        _ if is_comparable && !gradients.is_empty() && (may_be_hidden || !given.is_empty()) => {
            (Stage::Gradients, gradients)
        }
        _ if given.is_empty() => return None,
        Some(_) if began_alike => (Stage::Clipping, given),
        Some(_) if pair.gradient_edits[0] == Some(0) && !is_comparable => (Stage::Gradients, given),
        None if !is_comparable || given[0].is_absent.contains(&true) => (Stage::Gradients, given),
        _ => (Stage::Clipping, given),
    };
    Some(Found {
        stage,
        ratio: common_ratio(&rows),
        rows,
        settings: &[],
    })
}

/// Whether the gradients bear out an earlier difference of some size. A small one need only show
/// in most of them.
fn is_borne_out(pair: &StepPair, keys: &Keys, first: &Measured) -> bool {
    let given = pair.of_stage(keys, Stage::Clipping);
    let rows = if given.is_empty() {
        pair.of_stage(keys, Stage::Gradients)
    } else {
        given
    };
    let needed = (first.error / 100.0)
        .min(tolerance::gradient_floor(pair.epsilon))
        .max(first.tolerance);
    let is_subtle = first.error < 100.0 * tolerance::gradient_floor(0.0);
    // In half precision the tolerance of gradients hides much, but a fault goes on to the model's end.
    let mut last = pair
        .of_stage(keys, Stage::Forward)
        .iter()
        .rev()
        .take(3)
        .peekable();
    let lasts = last.peek().is_some() && last.all(|row| row.error > row.tolerance);
    let typical = quantile(rows.iter().map(|row| row.error), 0.75);
    rows.is_empty() || (is_subtle && typical > needed) || (lasts && typical > first.tolerance)
}

fn first_in<'a>(pair: &'a StepPair, keys: &'a Keys, is_first: bool) -> Option<Found<'a>> {
    let found = |stage, rows: Vec<&'a Measured>| {
        (!rows.is_empty()).then(|| Found {
            stage,
            ratio: common_ratio(&rows),
            rows,
            settings: &[],
        })
    };
    let rows = |stage| differing(pair.of_stage(keys, stage));
    let backward = of_backward(pair, keys);
    // What leaves the gradients as they are cannot be why they differ once they are clipped.
    let begins_at_clipping = backward
        .as_ref()
        .is_some_and(|own| own.stage == Stage::Clipping)
        && gradients_are_comparable(pair, keys);
    let matters = |found: &Found| {
        !begins_at_clipping && (backward.is_some() || is_borne_out(pair, keys, found.rows[0]))
    };
    let mut weights = rows(Stage::Weights);
    // A buffer that counts or averages batches follows the layout.
    weights.retain(|row| {
        !row.is_buffer
            || is_first
            || (backward.is_some() && row.norms[0] > 0.0 && !rows(Stage::Forward).is_empty())
    });
    let first_only = |found: Found<'a>| Found {
        ratio: common_ratio(&found.rows[..1]),
        ..found
    };
    let loss = || {
        let loss = found(Stage::Loss, rows(Stage::Loss)).filter(|_| !begins_at_clipping)?;
        let (own, ratio) = (loss.rows[0], backward.as_ref()?.ratio);
        // Any two losses have a ratio. A whole one is a scale that something undoes later.
        let factor = own.ratio.0.abs().max(1.0 / own.ratio.0.abs());
        let is_scale = factor > 1.5 && (factor / factor.round() - 1.0).abs() < own.tolerance;
        let ratio = ratio.filter(|ratio| (ratio / own.ratio.0 - 1.0).abs() < 0.02);
        (ratio.is_some() || !is_scale).then_some(Found { ratio, ..loss })
    };
    let early = found(Stage::Weights, weights)
        .or_else(|| {
            found(Stage::Inputs, rows(Stage::Inputs))
                .filter(matters)
                .map(first_only)
        })
        .or_else(|| {
            found(Stage::Forward, rows(Stage::Forward))
                .filter(matters)
                .map(first_only)
        })
        .or_else(loss);
    let update = found(Stage::Update, rows(Stage::Update));
    let state =
        found(Stage::Optimizer, rows(Stage::Optimizer)).filter(|_| is_first || update.is_some());
    let settings = (!pair.settings.is_empty()).then(|| Found {
        stage: Stage::Optimizer,
        rows: Vec::new(),
        settings: &pair.settings,
        ratio: None,
    });
    early.or(backward).or(state).or(settings).or(update)
}

/// Random numbers are drawn in another order when the work is split in another way.
fn is_by_chance(runs: &[Run; 2], pair: &StepPair, keys: &Keys, found: &Found) -> bool {
    let of = |side: usize| runs[side].of_step(pair.numbers[side]);
    let split = |side: usize| of(side).map(|step| step.passes).collect::<Vec<_>>();
    let sees_modules = pair
        .of_stage(keys, Stage::Forward)
        .iter()
        .any(|row| !keys[row.key].name.is_empty());
    let draws = match found.stage {
        Stage::Forward => found.rows[0].draws == [true; 2] || !sees_modules,
        Stage::Loss | Stage::Gradients => !sees_modules,
        _ => false,
    };
    let is_compiled_differently = !sees_modules
        && pair
            .left_out
            .iter()
            .any(|&key| keys[key].stage == Stage::Forward);
    draws
        && (0..2).all(|side| of(side).any(|step| step.drew_from.is_some()))
        && (split(0) != split(1) || is_compiled_differently)
}

pub fn report(runs: &[Run; 2], keys: &Keys, steps: &[StepPair]) -> NumbersReport {
    let judges_gradients = |pair: &&StepPair| {
        let mut rows = pair
            .of_stage(keys, Stage::Gradients)
            .iter()
            .chain(pair.of_stage(keys, Stage::Clipping));
        rows.any(Measured::is_judged)
    };
    let first = steps
        .iter()
        .enumerate()
        .find_map(|(index, pair)| Some((index, first_in(pair, keys, index == 0)?)));
    let compared = &steps[..first.as_ref().map_or(steps.len(), |(index, _)| index + 1)];
    let (judged, unjudged): (Vec<&StepPair>, Vec<&StepPair>) =
        compared.iter().partition(judges_gradients);
    let shown = &steps[first.as_ref().map_or(0, |(index, _)| *index)];
    let base = NumbersReport {
        steps: compared.iter().map(|pair| pair.numbers[0]).collect(),
        stages: words::stages(shown, keys, first.as_ref().map(|(_, found)| found)),
        not_compared: words::not_compared(
            shown,
            keys,
            if first.is_some() { &[] } else { &unjudged },
        ),
        ..NumbersReport::undecided(String::new())
    };
    match first {
        Some((_, found)) if is_by_chance(runs, shown, keys, &found) => NumbersReport { summary: words::by_chance(shown, keys, &found), ..base },
        Some((index, found)) => {
            let previous = index.checked_sub(1).map(|index| steps[index].numbers[0]);
            let difference = words::difference(runs, shown, keys, &found, previous);
            NumbersReport { differ: Some(true), summary: words::headline(&difference), first_difference: Some(difference), ..base }
        }
        None if judged.is_empty() => NumbersReport {
            summary: "no gradient could be compared. The optimizer must be torch's or a subclass, and must step the model's own parameters".into(),
            ..base
        },
        None => match runs.iter().position(Run::is_cut) {
            Some(side) => NumbersReport { summary: words::same_until_cut(&judged, side), ..base },
            None => NumbersReport { differ: Some(false), summary: words::same(&judged), ..base },
        },
    }
}
