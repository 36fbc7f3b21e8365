//! Reads a file's lines in order, and joins the messages that span several of them.

use std::collections::BTreeSet;
use std::mem::take;

use rustc_hash::FxHashMap;

use super::fact::{Call, Fact, GroupTag, Reach, What, Who};
use super::lines::{self, Line};
use super::messages::{self, Message, Python, Summary};
use super::ncclras;
use super::output::Output;
use super::prefixes::{self, Level, Prefixes};
use super::scan::Excerpts;
use super::threads::{Thread, Threads};
use super::tracebacks::{self, Ended, Tracebacks};
use crate::model::{Ending, Signature, plausible_rank};

/// An error's message is taken to go on for at most this many lines.
const MOST_MESSAGE_LINES: usize = 10;
const MOST_MESSAGE_BYTES: usize = 4000;
/// Six for each of 16,384 ranks.
const MOST_FACTS: usize = 100_000;
const MOST_FRAMES: usize = 256;

/// What one speaker is in the middle of.
#[derive(Default)]
struct Speaker {
    tracebacks: Tracebacks,
    /// The fact of its last exception, and how many more lines its message may have.
    last_error: Option<(usize, usize)>,
    /// Those whom its next traceback or stacks are of.
    subjects: Vec<Who>,
    /// The process that the first line of its open traceback names.
    named: Who,
    summary: Who,
    /// The stacks that it is printing, and the fact that is to hold them.
    stacks: Option<(usize, Threads)>,
    thrown: String,
}

#[derive(Default)]
struct Reader {
    facts: Vec<Fact>,
    speakers: FxHashMap<Who, Speaker>,
    output: Output,
    /// The ranks whose output torchrun passes on.
    shown_ranks: BTreeSet<u32>,
    /// The global rank of the node's first process, if its launcher has said so.
    first_rank: Option<u32>,
    /// The line that is being read.
    who: Who,
    group: Option<GroupTag>,
    time: Option<i64>,
    /// Whether the last rank that named its group rank had another global one.
    is_in_subgroup: bool,
    call_stack: Option<usize>,
    started_collective: Option<u32>,
    ncclras: ncclras::Report,
}

pub fn facts(excerpts: Excerpts) -> Vec<Fact> {
    let mut reader = Reader::default();
    let count = excerpts.texts.len();
    let texts = excerpts.texts.into_iter();
    for (index, text) in texts.map(|text| lines::without_noise(&text)).enumerate() {
        let whole = lines::split(&text);
        let mut parts: Vec<Line> = whole.iter().flat_map(|line| lines::parse(line)).collect();
        let learnt = Prefixes::learn(&parts.iter().map(|part| part.text));
        for part in &mut parts {
            part.strip(&learnt);
            reader.line(part);
        }
        if index + 1 < count {
            reader.output.pass_over();
        }
    }
    reader.last_words();
    let is_filtered = reader.shown_ranks.len() == 1;
    let omits_messages = excerpts.omits_messages || is_filtered || reader.facts.len() >= MOST_FACTS;
    if omits_messages {
        reader.add(Who::default(), What::LinesOmitted);
    }
    reader.finish();
    reader.facts.shrink_to_fit();
    reader.facts
}

impl Reader {
    fn add(&mut self, who: Who, what: What) -> usize {
        self.facts.push(Fact {
            who,
            group: self.group.clone(),
            time: self.time,
            file: 0,
            what,
        });
        self.facts.len() - 1
    }

    fn last_words(&mut self) {
        if let Some(text) = self.output.take_last_words() {
            self.add(Who::default(), What::LastWords(text));
        }
    }

    fn line(&mut self, line: &Line) {
        self.shown_ranks.extend(line.shown_rank);
        if self.facts.len() >= MOST_FACTS {
            return;
        }
        let mut messages = messages::find(line.text);
        let known = self.speakers.remove(&line.speaker);
        if messages.is_empty() && known.is_none() {
            self.output.add(line.text);
            return;
        }
        let mut speaker = known.unwrap_or_default();
        if messages.is_empty() {
            messages.extend(speaker.tracebacks.last_line(line.text).map(Message::Python));
        }
        // NCCL's result codes, such as `ncclSystemError`, stand within a message and look like exceptions.
        if speaker.last_error.is_some() && !speaker.tracebacks.is_open() {
            messages.retain(|message| {
                !matches!(message, Message::Python(Python::Exception { name, .. }) if name.starts_with(char::is_lowercase))
            });
        }
        // These can be part of an error's message.
        let is_reason = |message: &Message| {
            matches!(
                message,
                Message::Own(What::NetworkError { .. }) | Message::RaisedOn(_)
            )
        };
        if messages.iter().all(is_reason) {
            self.other_line(&mut speaker, line);
        }
        if !messages.is_empty() {
            (self.who, self.group) = line.tagged();
            self.time = line.time().or(self.time);
            if let Some(group_rank) = self.who.group_rank {
                self.is_in_subgroup = self.who.rank.is_some_and(|rank| rank != group_rank);
            }
        }
        for message in messages {
            self.message(&mut speaker, line, message);
        }
        self.speakers.insert(line.speaker.clone(), speaker);
    }

    /// A line that is no known message may go on with an error's.
    fn other_line(&mut self, speaker: &mut Speaker, line: &Line) {
        if line.text.trim().is_empty() || speaker.tracebacks.is_open() {
            return;
        }
        let error = speaker.last_error.as_mut().filter(|(_, left)| *left > 0);
        let message = error.and_then(|(index, left)| {
            *left -= 1;
            match &mut self.facts[*index].what {
                What::Raised(traceback) => Some(&mut traceback.message),
                What::Aborted(Ending::Raised { message, .. }) => Some(message),
                _ => None,
            }
        });
        if let Some(message) = message.filter(|message| message.len() < MOST_MESSAGE_BYTES) {
            message.push('\n');
            message.extend(line.text.chars().take(MOST_MESSAGE_BYTES));
        }
        self.output.add(line.text);
    }

    #[expect(
        clippy::too_many_lines,
        reason = "it has one short arm for each kind of message"
    )]
    fn message(&mut self, speaker: &mut Speaker, line: &Line, message: Message) {
        match message {
            Message::Own(what) => {
                let is_error = matches!(what, What::Aborted(_));
                let index = self.add(self.who.clone(), what);
                if is_error {
                    speaker.last_error = Some((index, MOST_MESSAGE_LINES));
                }
            }
            Message::About(all, what) => {
                if matches!(what, What::ToldToStop | What::Exited(_)) {
                    self.last_words();
                }
                for mut who in all {
                    if what == What::LauncherRan {
                        who.rank =
                            self.first_rank
                                .zip(who.local_rank)
                                .and_then(|(first, local)| {
                                    plausible_rank(i64::from(first) + i64::from(local))
                                });
                    }
                    self.add(beside(who, &line.speaker), what.clone());
                }
            }
            Message::OfMembers { own, members } => self.members(speaker, own, members),
            Message::FirstRank(rank) => self.first_rank = Some(rank),
            Message::Python(part) => self.python(speaker, line, part),
            Message::Subject(subjects) => {
                self.end_stacks(speaker);
                speaker.subjects = subjects;
            }
            Message::RaisedOn(rank) => {
                if let Some((index, _)) = speaker.last_error {
                    self.facts[index].who.group_rank = Some(rank);
                    // The lines up to here were the error's message, and not the job going on.
                    if let What::Raised(traceback) = &mut self.facts[index].what {
                        traceback.lines_after = self.output.counts;
                    }
                }
            }
            Message::Summary(part) => self.summary(speaker, line, part),
            Message::FatalSignal(reason) => {
                self.end_stacks(speaker);
                let index = self.add(
                    self.who.clone(),
                    What::Crashed {
                        reason,
                        stack: Vec::new(),
                    },
                );
                speaker.stacks = Some((index, Threads::default()));
            }
            Message::Thread(thread) => {
                if thread == Thread::Main
                    && speaker
                        .stacks
                        .as_ref()
                        .is_some_and(|(_, known)| known.has_main())
                {
                    self.end_stacks(speaker);
                }
                self.threads(speaker).begin(thread);
            }
            // Other text can look like a frame.
            Message::StackFrame(frame) => speaker
                .stacks
                .iter_mut()
                .for_each(|(_, threads)| threads.add(frame.clone())),
            Message::CallStackBegins => {
                self.call_stack = Some(self.add(self.who.clone(), What::CallStack(Vec::new())));
            }
            Message::CallFrame(frame) => {
                let fact = self.call_stack.map(|index| &mut self.facts[index].what);
                if let Some(What::CallStack(stack)) = fact {
                    stack.extend((stack.len() < MOST_FRAMES).then_some(frame));
                }
            }
            Message::Terminated(name) => speaker.thrown = name,
            Message::Thrown(message) => {
                let ending = Ending::Raised {
                    name: python_name(&take(&mut speaker.thrown)),
                    message,
                    stack: Vec::new(),
                };
                self.message(speaker, line, Message::Own(What::Aborted(ending)));
            }
            Message::StartedCollective(seq) => self.started_collective = Some(seq),
            Message::StartedBy(ranks, op) => {
                let call = What::InCall(Box::new(Call {
                    seq: self.started_collective,
                    signature: Signature {
                        op,
                        ..Signature::default()
                    },
                    was_compared: false,
                }));
                let members = ranks.into_iter().map(|rank| (rank, call.clone()));
                self.members(speaker, None, members.collect());
            }
            Message::Ncclras(part) => {
                for (who, what) in self.ncclras.read(part) {
                    self.add(who, what);
                }
            }
        }
    }

    fn python(&mut self, speaker: &mut Speaker, line: &Line, part: Python) {
        let parts = match part {
            Python::Exception { name, message } => tracebacks::untangle(&name, &message),
            Python::Begins => {
                speaker.named = prefixes::named_in(line.text);
                vec![Python::Begins]
            }
            other => vec![other],
        };
        for part in parts {
            if let Some(ended) = speaker.tracebacks.read(part) {
                self.traceback(speaker, line, ended);
            }
        }
    }

    /// Group ranks are taken for global ones, unless the speaker's own two differ.
    fn members(&mut self, speaker: &Speaker, own: Option<u32>, members: Vec<(u32, What)>) {
        let differs = own.zip(self.who.rank).map(|(own, rank)| own != rank);
        if differs.unwrap_or(self.is_in_subgroup) {
            return;
        }
        if let Some((index, _)) = speaker.last_error.filter(|_| own.is_some()) {
            self.facts[index].who.group_rank = own;
        }
        for (rank, what) in members {
            self.add(Who::rank(rank), what);
        }
    }

    fn traceback(&mut self, speaker: &mut Speaker, line: &Line, ended: Ended) {
        let mut traceback = ended.traceback;
        let subjects = take(&mut speaker.subjects);
        if line.has_rank_prefix || !subjects.is_empty() {
            traceback.reach = Reach::Uncaught;
        } else if line.level == Level::Harmless && traceback.reach == Reach::Function {
            traceback.reach = Reach::Handled;
        }
        traceback.lines_after = self.output.counts;
        traceback.follows_training = self.output.counts.progress > 0;
        let last = speaker.last_error.map(|(index, _)| index);
        if let Some(index) = last
            && let What::Raised(earlier) = &mut self.facts[index].what
        {
            if ended.is_chained {
                tracebacks::chain(earlier, traceback);
                speaker.last_error = Some((index, MOST_MESSAGE_LINES));
                return;
            }
            // A DataLoader puts its worker's traceback into the message of its own error.
            if earlier.message.starts_with("Caught ") && earlier.message.contains(" process") {
                earlier.message = traceback.message;
                earlier.stack.splice(0..0, traceback.stack);
                earlier.lines_after = self.output.counts;
                return;
            }
        }
        let speakers = if subjects.is_empty() {
            let (named, own) = (take(&mut speaker.named), self.who.clone());
            vec![Who {
                rank: own.rank.or(named.rank),
                local_rank: own.local_rank.or(named.local_rank),
                ..own
            }]
        } else {
            subjects
        };
        for who in speakers {
            let index = self.add(who, What::Raised(traceback.clone()));
            speaker.last_error = Some((index, MOST_MESSAGE_LINES));
        }
    }

    fn summary(&mut self, speaker: &mut Speaker, line: &Line, part: Summary) {
        let entry = &mut speaker.summary;
        match part {
            Summary::Host(host) => *entry = Who::default().on(&host),
            Summary::Rank(rank, local) => {
                (entry.rank, entry.local_rank) = (Some(rank), Some(local));
            }
            Summary::Exit(exit, pid) => {
                entry.pid = Some(pid);
                let who = beside(entry.clone(), &line.speaker);
                self.add(who, What::Exited(exit));
            }
            Summary::HasTraceback => speaker.subjects = vec![take(entry)],
        }
    }

    fn threads<'a>(&mut self, speaker: &'a mut Speaker) -> &'a mut Threads {
        let begin = || {
            let who = take(&mut speaker.subjects)
                .pop()
                .unwrap_or(self.who.clone());
            (self.add(who, What::Stood(Vec::new())), Threads::default())
        };
        &mut speaker.stacks.get_or_insert_with(begin).1
    }

    fn end_stacks(&mut self, speaker: &mut Speaker) {
        if let Some((index, threads)) = speaker.stacks.take()
            && let What::Stood(stack) | What::Crashed { stack, .. } = &mut self.facts[index].what
        {
            *stack = threads.into_stack();
        }
    }

    fn finish(&mut self) {
        let mut speakers: Vec<(Who, Speaker)> = self.speakers.drain().collect();
        speakers.sort_by_key(|(who, _)| (who.rank, who.task, who.pid));
        let has_error = self
            .facts
            .iter()
            .any(|fact| fact.what.is_failure() || matches!(fact.what, What::Raised(_)));
        for (who, mut speaker) in speakers {
            self.end_stacks(&mut speaker);
            if let Some(mut traceback) = speaker.tracebacks.cut_off().filter(|_| !has_error) {
                traceback.lines_after = self.output.counts;
                self.add(who, What::Raised(traceback));
            }
        }
        for fact in &mut self.facts {
            if let What::Raised(traceback) = &mut fact.what {
                traceback.lines_after = self.output.counts.since(traceback.lines_after);
            }
        }
    }
}

/// A launcher speaks of processes on its own host.
fn beside(who: Who, launcher: &Who) -> Who {
    if who.host.is_empty() && (who.pid.is_some() || who.local_rank.is_some()) {
        who.on(&launcher.host)
    } else {
        who
    }
}

/// The name under which Python would have raised what C++ threw.
fn python_name(thrown: &str) -> String {
    match thrown.strip_prefix("c10::") {
        Some(name) if name.starts_with("Dist") => name,
        _ => "RuntimeError",
    }
    .into()
}
