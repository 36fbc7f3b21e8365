//! Follows the Python tracebacks in the lines of one speaker.

use std::mem::take;
use std::sync::LazyLock;

use regex::Regex;

use super::fact::{Reach, Traceback};
use super::messages::Python;
use crate::model::{Frame, is_communication_error};

const MOST_FRAMES: usize = 256;
/// More processes than this do not write to one line.
const MOST_TORN_TOGETHER: usize = 64;
/// With these a launcher passes on how its ranks ended, which other messages tell.
const OF_LAUNCHERS: [&str; 10] = [
    "ActorDiedError",
    "CalledProcessError",
    "ChildFailedError",
    "ProcessExitedException",
    "ProcessRaisedException",
    "RayActorError",
    "RayTaskError",
    "SignalException",
    "TrainingFailedError",
    "WorkerGroupError",
];

#[derive(Default)]
pub struct Tracebacks {
    /// How many have begun and not ended. Processes without a prefix mix their lines.
    open: usize,
    is_mixed: bool,
    /// Outermost first.
    frames: Vec<Frame>,
    is_ignored: bool,
    is_chained: bool,
}

pub struct Ended {
    pub traceback: Traceback,
    /// It was raised while the one before it was being handled.
    pub is_chained: bool,
}

impl Tracebacks {
    pub fn read(&mut self, part: Python) -> Option<Ended> {
        match part {
            Python::Begins => {
                if self.open == 0 {
                    self.frames.clear();
                }
                (self.is_mixed, self.open) = (self.open > 0, self.open + 1);
            }
            Python::Chained => self.is_chained = true,
            Python::Ignored => self.is_ignored = true,
            Python::Frame(frame) => {
                let is_repeat = self.is_mixed && self.frames.contains(&frame);
                if !is_repeat && self.frames.len() < MOST_FRAMES {
                    self.frames.push(frame);
                }
            }
            Python::Exception { name, message } => return self.end(name, message),
        }
        None
    }

    /// An exception with an unusual name is known only by ending a traceback.
    pub fn last_line(&self, text: &str) -> Option<Python> {
        static NAME: LazyLock<Regex> = LazyLock::new(|| {
            let name =
                r"^(?:(?:[a-z_][[:word:]]*\.)+([[:word:]]+)|((?:[A-Z][a-z]+){2,}))(?:: (.*))?$";
            Regex::new(name).expect("the pattern is valid")
        });
        let found = NAME.captures(Some(text).filter(|_| self.is_open())?)?;
        let name = found.get(1).or(found.get(2))?.as_str();
        // A module's name alone on a line is dotted too.
        if found.get(3).is_none() && !name.starts_with(char::is_uppercase) {
            return None;
        }
        Some(Python::Exception {
            name: name.into(),
            message: found.get(3).map_or("", |message| message.as_str()).into(),
        })
    }

    pub fn is_open(&self) -> bool {
        self.open > 0 || !self.frames.is_empty()
    }

    /// The one that a paste ends in the middle of.
    pub fn cut_off(&mut self) -> Option<Traceback> {
        let name = (self.open > 0).then_some("an error whose text is cut off")?;
        Some(self.end(name.into(), String::new())?.traceback)
    }

    fn end(&mut self, name: String, message: String) -> Option<Ended> {
        let begins_in_function = self
            .frames
            .first()
            .is_some_and(|first| !is_outermost(first));
        let reach = match self.open {
            0 if self.frames.is_empty() => Reach::Function,
            1 if begins_in_function => Reach::Function,
            _ => Reach::Top,
        };
        self.open = self.open.saturating_sub(1);
        let mut stack = if self.open > 0 {
            self.frames.clone()
        } else {
            take(&mut self.frames)
        };
        stack.reverse();
        let (is_ignored, is_chained) = (take(&mut self.is_ignored), take(&mut self.is_chained));
        (!is_ignored && !OF_LAUNCHERS.contains(&name.as_str())).then_some(Ended {
            traceback: Traceback {
                name,
                message,
                stack,
                reach,
                lines_after: super::output::Counts::default(),
                follows_training: false,
            },
            is_chained,
        })
    }
}

/// Python writes an exception's name, its colon and its text one by one, so processes that fail at
/// once tear each other's lines.
pub fn untangle(name: &str, message: &str) -> Vec<Python> {
    let mut names: Vec<&str> = name
        .split_inclusive("Error")
        .take(MOST_TORN_TOGETHER + 1)
        .collect();
    if names.len() > MOST_TORN_TOGETHER {
        return Vec::new();
    }
    if names.iter().any(|part| *part != names[0]) {
        names = vec![name];
    }
    let (mut message, mut count) = (message, names.len());
    while let Some(rest) = message
        .strip_prefix(names[0])
        .filter(|rest| rest.starts_with(':'))
    {
        (message, count) = (rest.trim_start_matches([':', ' ']), count + 1);
    }
    if count > 1 {
        message = message.trim_start_matches([':', ' ']);
        let once = |times: usize| {
            message
                .get(..message.len() / times)
                .filter(|part| part.repeat(times) == message)
        };
        message = (2..=count).rev().find_map(once).unwrap_or(message);
    }
    let exception = |_| Python::Exception {
        name: names[0].into(),
        message: message.into(),
    };
    (0..names.len()).map(exception).collect()
}

fn is_outermost(frame: &Frame) -> bool {
    ["<module>", "_run_module_as_main", "_bootstrap"].contains(&&*frame.function)
}

/// Makes `earlier` stand for a chain of two. A peer's absence explains whatever its handler raises,
/// and a collective that fails in a handler hides the error that led there.
pub fn chain(earlier: &mut Traceback, later: Traceback) {
    let is_of_peers =
        |traceback: &Traceback| is_communication_error(&traceback.name, &traceback.message);
    if is_of_peers(earlier) == is_of_peers(&later) {
        *earlier = later;
    } else {
        earlier.reach = later.reach;
    }
}
