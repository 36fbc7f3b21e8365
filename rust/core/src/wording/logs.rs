//! What a reader must know of the ranks that a log names.

use crate::model::{JobFacts, RankNaming};

pub fn caveats(facts: &JobFacts) -> impl Iterator<Item = &'static str> {
    let naming = match facts.naming {
        RankNaming::Global => None,
        RankNaming::Local => Some(
            "the files give only local ranks, which are the global ones on the first node alone",
        ),
        RankNaming::ByPid => Some(
            "the files give no ranks, so the processes are numbered in the order of their pids",
        ),
    };
    let omission = "this log leaves lines out, so other ranks may have printed the same";
    naming
        .into_iter()
        .chain(facts.omits_lines.then_some(omission))
}

/// Nothing shows which process wrote it.
pub fn last_words(facts: &JobFacts) -> Option<String> {
    let traceback = facts.last_traceback.as_ref().map(|ending| {
        format!(
            "before that, a process {}",
            super::sides::how_it_ended(ending)
        )
    });
    traceback.or_else(|| {
        Some(format!(
            "the last line before that to speak of a failure is: {}",
            facts.last_words.as_ref()?
        ))
    })
}

/// What the log holds beyond the failure that is reported.
pub fn what_follows(facts: &JobFacts) -> Option<String> {
    if facts.is_started_again {
        return Some(
            "a launcher's start-up message follows, so there may be a later start, which shows no failure".into(),
        );
    }
    let ending = super::sides::how_it_ended(facts.much_later_error.as_ref()?);
    Some(format!(
        "the log goes on, perhaps with other runs, and at its end a process {ending}"
    ))
}
