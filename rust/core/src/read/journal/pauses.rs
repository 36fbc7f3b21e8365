//! Keeps what was seen of a rank in its latest pauses. Only other ranks' journals can show which
//! of them the job timed out in.

use super::completion::{Completions, Tables};
use crate::model::{Call, Pause, Snapshot};

const MOST_PAUSES: usize = 8;
const MOST_STACKS: usize = 16;
const MOST_LOOKS: usize = 2;

/// A pause, with its looks at which calls had finished. One look has a part for each backend.
type Kept = (Pause, Vec<(i64, Vec<Completions>)>);

#[derive(Clone, Default)]
pub struct Pauses(Vec<Kept>);

impl Pauses {
    fn current(&mut self) -> Option<&mut Kept> {
        self.0
            .last_mut()
            .filter(|(pause, _)| pause.ended == i64::MAX)
    }

    pub fn stood(&mut self, since: i64, at: i64, position: usize, snapshot: &Snapshot) {
        if self.current().is_none() {
            if self.0.len() == MOST_PAUSES {
                // Only a long pause has a look at its calls.
                let short = self.0.iter().position(|(_, looks)| looks.is_empty());
                self.0.remove(short.unwrap_or(0));
            }
            let pause = Pause {
                began: since,
                ended: i64::MAX,
                ..Pause::default()
            };
            self.0.push((pause, Vec::new()));
        }
        let (place, Some((pause, _))) = ((position, snapshot.clone()), self.current()) else {
            return;
        };
        if pause.stacks.last().is_none_or(|(_, last)| *last != place) {
            pause.stacks.push((at, place));
            pause
                .stacks
                .drain(..pause.stacks.len().saturating_sub(MOST_STACKS));
        }
    }

    pub fn saw(&mut self, at: i64, completions: &Completions, is_new_look: bool) {
        let Some((_, looks)) = self.current() else {
            return;
        };
        match looks.last_mut().filter(|_| !is_new_look) {
            Some((_, parts)) => parts.push(completions.clone()),
            None => looks.push((at, vec![completions.clone()])),
        }
        looks.drain(..looks.len().saturating_sub(MOST_LOOKS));
    }

    pub fn end(&mut self, at: i64) {
        if let Some((pause, _)) = self.current() {
            pause.ended = at;
        }
    }

    /// `calls` have no states yet.
    pub fn finish(self, calls: &[Call], tables: Tables) -> Vec<Pause> {
        let unfinished = |(at, parts): (i64, Vec<Completions>)| {
            let all = parts.iter().flat_map(|part| part.unfinished(calls, tables));
            (at, all.collect())
        };
        let pause = |(pause, looks): Kept| Pause {
            unfinished: looks.into_iter().map(unfinished).collect(),
            ..pause
        };
        self.0.into_iter().map(pause).collect()
    }
}
