//! The sentences of a comparison.

use indexmap::IndexSet;

use super::measure::{Measured, StepPair};
use super::report::{Difference, StageResult};
use super::run::{Key, Keys, Run};
use super::verdict::Found;
use crate::model::{Stage, sorted};
use crate::wording::numbers::percent;
use crate::wording::phrases::{listed, plural, ranges};

const MOST_NAMES: usize = 32;
const RUNS: [&str; 2] = ["BEFORE", "AFTER"];
const STAGES: [(Stage, &str, &str); 8] = [
    (Stage::Weights, "in the weights", "tensor"),
    (Stage::Inputs, "in the inputs", "argument"),
    (Stage::Forward, "in the forward pass", "activation"),
    (Stage::Loss, "in the loss", "value"),
    (Stage::Gradients, "in the gradients", "tensor"),
    (
        Stage::Clipping,
        "between backward and the optimizer",
        "gradient",
    ),
    (Stage::Optimizer, "in the optimizer", "state tensor"),
    (Stage::Update, "in the update", "tensor"),
];

pub fn name(key: &Key) -> &str {
    match &*key.name {
        "" if key.stage == Stage::Loss => "loss",
        "" => "the model",
        name => name,
    }
}

fn parent(name: &str) -> &str {
    name.rsplit_once('.')
        .map_or("the model", |(parent, _)| parent)
}

/// Three digits.
fn number(value: f64) -> String {
    format!("{value:.2e}")
        .parse::<f64>()
        .map_or("NaN".into(), |value| value.to_string())
}

fn amount(row: &Measured) -> String {
    match row.norms.map(f64::is_finite) {
        [true, true] => format!(
            "by {}, where rounding explains {}",
            percent(row.error),
            percent(row.tolerance)
        ),
        [first, _] => format!(
            "in that only {} is not finite there",
            RUNS[usize::from(first)]
        ),
    }
}

/// What a factor is equal to, if it is one of the things by which a job divides.
fn factor(runs: &[Run; 2], pair: &StepPair, ratio: f64) -> String {
    let passes = |side: usize| {
        runs[side]
            .of_step(pair.numbers[side])
            .next()
            .map_or(1, |step| step.passes.max(1))
    };
    let counts = [
        ("ranks", [0, 1].map(|side| runs[side].ranks.len() as u32)),
        ("backward passes in a step", [0, 1].map(passes)),
    ];
    let fits = |[a, b]: [u32; 2]| {
        a != b && (ratio.abs().ln().abs() - (f64::from(a) / f64::from(b)).ln().abs()).abs() < 0.02
    };
    let hints: Vec<_> = counts
        .iter()
        .filter(|(_, both)| fits(*both))
        .map(|(what, [a, b])| format!("the number of {what} ({a} and {b})"))
        .collect();
    let hint = if hints.is_empty() {
        String::new()
    } else {
        format!(", which is the ratio of {}", hints.join(", and of "))
    };
    format!("{} times as large in AFTER{hint}", number(ratio))
}

fn of_forward(runs: &[Run; 2], pair: &StepPair, key: &Key, row: &Measured) -> String {
    let (name, amount) = (name(key), amount(row));
    let states = [0, 1].map(|side| {
        runs[side]
            .of_step(pair.numbers[side])
            .next()
            .and_then(|step| step.drew_from)
    });
    let cause = match (row.is_in_eval, row.draws) {
        ([a, b], _) if a != b => format!("; it is in eval mode only in {}", RUNS[usize::from(b)]),
        (_, [a, b]) if a != b => {
            format!("; it draws random numbers only in {}", RUNS[usize::from(b)])
        }
        (_, [true, _]) if states[0] != states[1] => {
            "; it draws random numbers, and the generator's state differs".into()
        }
        _ => String::new(),
    };
    if key.part.starts_with("input") {
        format!(
            "the input of {name} differs {amount}. No earlier module's output does, so look at the code of {} before this call{cause}",
            parent(&key.name)
        )
    } else {
        format!("the output of {name} differs {amount}, and nothing before it does{cause}")
    }
}

fn text(runs: &[Run; 2], pair: &StepPair, keys: &Keys, found: &Found, names: &[String]) -> String {
    let some = listed(names, 2);
    if let Some(first) = found.settings.first() {
        return format!(
            "{} is {} in BEFORE and {} in AFTER, for {some}",
            first.name, first.values[0], first.values[1]
        );
    }
    let (row, all) = (found.rows[0], pair.of_stage(keys, found.stage).len());
    let (key, first) = (&keys[row.key], &names[0]);
    let how = found.ratio.map_or_else(
        || format!("differs {}", amount(row)),
        |ratio| format!("is {}", factor(runs, pair, ratio)),
    );
    let lacking = row
        .is_absent
        .iter()
        .position(|&absent| absent)
        .map(|side| RUNS[side]);
    let others = if names.len() > 1 {
        format!("; {} of {all} differ", found.rows.len())
    } else {
        String::new()
    };
    let is_every = found.ratio.is_some() && 10 * found.rows.len() >= 8 * all && all > 1;
    let versions = if row.has_versions == [false, true] {
        "; the ranks of AFTER do not agree on it"
    } else {
        ""
    };
    match (found.stage, lacking) {
        (Stage::Optimizer, Some(run)) => {
            let states: IndexSet<&str> =
                found.rows.iter().map(|row| &*keys[row.key].part).collect();
            format!(
                "the optimizer of {run} has no state for {some}, and the other has {}",
                listed(&Vec::from_iter(states), 4)
            )
        }
        (Stage::Update, Some(run)) => format!("the optimizer of {run} does not step {some}"),
        (_, Some(run)) => format!("{run} has no gradient for {some}"),
        (Stage::Weights, _) => format!("{first} {how}{versions}{others}"),
        (Stage::Inputs, _) => format!("the step's data differs: {} of {first} {how}", key.part),
        (Stage::Forward, _) if found.ratio.is_some() => {
            format!("{}. It {how}", of_forward(runs, pair, key, row))
        }
        (Stage::Forward, _) => of_forward(runs, pair, key, row),
        (Stage::Loss, _) => format!("the loss {how}, and the outputs of the modules do not"),
        (Stage::Gradients, _) if is_every => format!("every gradient {how}"),
        (Stage::Gradients, _) => format!(
            "the gradient of {first}, which backward reaches first, {how}{versions}{others}"
        ),
        (Stage::Clipping, _) if is_every => format!("every gradient that the optimizer gets {how}"),
        (Stage::Clipping, _) => {
            format!("the gradient of {first} that the optimizer gets {how}{versions}{others}")
        }
        (Stage::Optimizer, _) => format!("{} of {first} {how}{others}", key.part),
        (Stage::Update, _) => {
            format!("the update of {first} {how}, though its gradient and settings do not{others}")
        }
    }
}

pub fn difference(
    runs: &[Run; 2],
    pair: &StepPair,
    keys: &Keys,
    found: &Found,
    previous: Option<u32>,
) -> Difference {
    let of_first_setting = found
        .settings
        .iter()
        .filter(|own| own.name == found.settings[0].name)
        .map(|own| own.key);
    let all: Vec<usize> = found
        .rows
        .iter()
        .map(|row| row.key)
        .chain(of_first_setting)
        .collect();
    let mut names = Vec::from_iter(
        all.iter()
            .map(|&key| name(&keys[key]).to_owned())
            .collect::<IndexSet<_>>(),
    );
    let mut text = text(runs, pair, keys, found, &names);
    if let Some(previous) = previous.filter(|previous| previous + 1 < pair.numbers[0]) {
        text = format!(
            "{text}. The steps since step {previous} were not summarised, so it may have begun in one of them"
        );
    }
    names.truncate(MOST_NAMES);
    let entries = runs[1]
        .ranks
        .iter()
        .flat_map(|rank| rank.keys.iter().zip(&rank.numbers.entries));
    let (file, line) = entries
        .filter(|(key, _)| **key == Some(all[0]))
        .find_map(|(_, entry)| entry.at.clone())
        .unzip();
    let row = found.rows.first();
    Difference {
        step: pair.numbers[0],
        stage: found.stage,
        names,
        ratio: found.ratio,
        relative_error: row.map(|row| row.error),
        tolerance: row.map(|row| row.tolerance),
        text,
        file,
        line,
    }
}

pub fn headline(difference: &Difference) -> String {
    let at = match &difference.names[..] {
        _ if difference.stage == Stage::Loss => String::new(),
        [only] => format!(", at {only}"),
        [first, ..] if difference.stage == Stage::Forward => format!(", at {first}"),
        _ => String::new(),
    };
    format!(
        "the runs first differ in step {}, {}{at}",
        difference.step, STAGES[difference.stage as usize].1
    )
}

pub fn by_chance(pair: &StepPair, keys: &Keys, found: &Found) -> String {
    let place = if found.stage == Stage::Forward {
        name(&keys[found.rows[0].key])
    } else {
        "the model"
    };
    format!(
        "the runs are the same up to {place} in step {}, which draws random numbers. Another layout draws others, so set \
        dropout to 0 in both runs and record them again",
        pair.numbers[0]
    )
}

pub fn same(steps: &[&StepPair]) -> String {
    let numbers: Vec<u32> = steps.iter().map(|pair| pair.numbers[0]).collect();
    let noun = if numbers.len() == 1 { "step" } else { "steps" };
    let [before, after] = steps[0].numbers;
    let shift = if before == after {
        String::new()
    } else {
        format!("; step {before} of BEFORE is step {after} of AFTER")
    };
    format!(
        "the runs differ by no more than rounding in {noun} {}{shift}",
        ranges(&numbers)
    )
}

pub fn same_until_cut(steps: &[&StepPair], side: usize) -> String {
    format!(
        "{}, but a file of {} is cut short. If it was cut in copying, copy it again",
        same(steps),
        RUNS[side]
    )
}

pub fn stages(pair: &StepPair, keys: &Keys, found: Option<&Found>) -> Vec<StageResult> {
    let result = |&(stage, _, noun): &(Stage, &str, &str)| {
        let rows = pair.of_stage(keys, stage);
        let judged: Vec<&Measured> = rows.iter().filter(|row| row.is_judged()).collect();
        let differing = judged.iter().filter(|row| row.differs()).count();
        let worst = judged.iter().map(|row| row.error).fold(0.0, f64::max);
        let has_settings =
            stage == Stage::Optimizer && !pair.of_stage(keys, Stage::Update).is_empty();
        let (differ, text) = match found.filter(|found| found.stage == stage) {
            Some(found) if found.rows.is_empty() => (Some(true), "a setting differs".into()),
            Some(found) => (
                Some(true),
                format!(
                    "{} of {}",
                    found.rows.len(),
                    plural(rows.len().max(found.rows.len()), noun)
                ),
            ),
            None if judged.is_empty() && has_settings => {
                (Some(false), "the settings; it has no state yet".into())
            }
            None if judged.is_empty() => (None, "nothing to compare".into()),
            None if differing > 0 => (
                None,
                format!(
                    "{differing} of {} differ, in a way that a later stage undoes",
                    plural(judged.len(), noun)
                ),
            ),
            None => (
                Some(false),
                format!("{}, within {}", plural(judged.len(), noun), percent(worst)),
            ),
        };
        StageResult {
            stage,
            differ,
            text,
        }
    };
    STAGES
        .iter()
        .filter(|(stage, ..)| found.is_none_or(|found| *stage <= found.stage))
        .map(result)
        .collect()
}

pub fn not_compared(pair: &StepPair, keys: &Keys, unjudged: &[&StepPair]) -> Vec<String> {
    let of_stage = |(stage, what): (Stage, &str)| {
        let left_out = pair
            .left_out
            .iter()
            .map(|&key| &keys[key])
            .filter(|key| key.stage == stage && !key.part.starts_with("input"));
        let names = Vec::from_iter(left_out.map(name).collect::<IndexSet<_>>());
        (!names.is_empty()).then(|| {
            format!(
                "{what} {}, which only one run shows, or whose parts fit in no way",
                listed(&names, 3)
            )
        })
    };
    let kinds = [
        (Stage::Weights, "the weights"),
        (Stage::Forward, "the output of"),
        (Stage::Optimizer, "some state of the optimizer for"),
    ];
    let steps = sorted(unjudged.iter().map(|pair| pair.numbers[0]));
    let late = (!steps.is_empty()).then(|| {
        format!(
            "the gradients of steps {}, by which rounding has grown too large to tell",
            ranges(&steps)
        )
    });
    kinds.into_iter().filter_map(of_stage).chain(late).collect()
}
